package record

import (
	"math"
	"time"
)

const (
	// Forever is the time left to a hold that never expires.
	Forever = time.Duration(math.MaxInt64)

	// MaxTTL is the longest leaseDurationSeconds. It stands for "no expiry", because other
	// implementations read a missing duration as expired.
	MaxTTL = math.MaxInt32 * time.Second

	// truncation is what the server cuts off the times in managedFields.
	truncation = time.Second
)

// Now is a reading of the wall clock: the API server's where it can be had, else the local one.
type Now struct {
	Local    time.Time // what the local clock shows
	Stamp    time.Time // the time to write into a Lease
	Earliest time.Time // what contenders reckon with
	Latest   time.Time // what holders reckon with
	Server   bool      // whether the reading was checked against the server's clock
}

// LocalNow is the reading of a client that cannot see the server's clock.
func LocalNow(t time.Time) Now { return Now{Local: t, Stamp: t, Earliest: t, Latest: t} }

// TTL returns the holder's duration, or Forever.
func (r Record) TTL() time.Duration {
	seconds := r.Spec.LeaseDurationSeconds
	if seconds == nil || *seconds == math.MaxInt32 {
		return Forever
	}
	return time.Duration(max(*seconds, 0)) * time.Second
}

// UntilExpired returns how long a contender must still wait, if the hold is not renewed: zero or less
// means that the Lease may be taken. It is the latest that the hold can end.
//
// unchanged is how long the caller has seen this Version, on its monotonic clock, counted from a reply.
func (r Record) UntilExpired(unchanged time.Duration, now Now, skew time.Duration) time.Duration {
	unchanged = max(unchanged, 0) // A sighting from outside a synctest bubble lies in its future.
	if r.Free() {
		return -unchanged
	}
	ttl := r.TTL()
	if ttl == Forever {
		return Forever
	}
	left := ttl - unchanged
	if written := r.lastWrite(); !written.IsZero() {
		// Added one at a time: the sum of the durations could overflow.
		left = min(left, written.Add(ttl).Add(skew).Add(truncation).Sub(now.Earliest))
	}
	// Nothing is known of the time before the first sighting.
	return max(left, -unchanged)
}

func (r Record) lastWrite() time.Time {
	if !r.managers.specWritten.IsZero() {
		return r.managers.specWritten
	}
	return r.specTime()
}

func (r Record) specTime() time.Time { return later(r.Renewed(), r.Acquired()) }

func seconds(d time.Duration) int32 {
	if d >= MaxTTL {
		return math.MaxInt32
	}
	return int32((d + time.Second - 1) / time.Second) //nolint:gosec // Below MaxTTL, so it fits.
}

// RoundTTL rounds d up to the whole seconds that a Lease can store.
func RoundTTL(d time.Duration) time.Duration { return time.Duration(seconds(d)) * time.Second }
