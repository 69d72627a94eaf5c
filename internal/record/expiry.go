package record

import (
	"cmp"
	"math"
	"slices"
	"strings"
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

// Now is the present, by each clock that this process can see.
type Now struct {
	Local    time.Time // the local clock, with its monotonic reading
	Stamp    time.Time // the time to write into a Lease: the server's, if the local clock is wrong
	Earliest time.Time // what contenders reckon with: the earliest that any clock shows
	Latest   time.Time // what holders reckon with

	// Checked means that the local clock has been compared with a second one.
	Checked bool
	// Disputed means that the local clock and a Date header disagree, and the server has not said which is right.
	Disputed bool
}

// LocalNow is the present for a process that has seen no other clock.
func LocalNow(t time.Time) Now {
	wall := t.Round(0)
	return Now{Local: t, Stamp: wall, Earliest: wall, Latest: wall}
}

// clockAhead returns the seconds by which the local clock is ahead of the stamp. A holder stores it, so that
// contenders do not take its hold early if the server's clock was the wrong one.
func (n Now) clockAhead() int32 { return seconds(max(n.Local.Round(0).Sub(n.Stamp), 0)) }

// A Reading is a Record with all that is needed to judge which of its holds are alive.
type Reading struct {
	Record
	Seen Sighting
	Now  Now
	Skew time.Duration // how far clocks may disagree
	// Ended, if set, reports a holding that the caller knows to be over, though it is still on the Lease.
	Ended func(Holding) bool
}

// Ending returns r with one more holding that counts as over.
func (r Reading) Ending(h Holding) Reading {
	before := r
	r.Ended = func(other Holding) bool { return other == h || before.knownEnded(other) }
	return r
}

func (r Reading) knownEnded(h Holding) bool { return r.Ended != nil && r.Ended(h) }

// Unchanged returns how long this process has seen the spec as it is.
func (r Reading) Unchanged() time.Duration { return r.Seen.version.age(r.Now) }

// UntilExpired returns how long a contender must still wait for h, if it is not renewed. That is the latest
// that the hold can end. Once it may be taken, the result is minus the time since then.
func (r Reading) UntilExpired(h Holding) time.Duration {
	if r.knownEnded(h) {
		return -r.Seen.members.age(r.Now)
	}
	return min(r.untilOutwaited(h), r.untilOld(h))
}

// untilOutwaited is the first rule of expiry: this process has seen the holding unchanged for its TTL.
func (r Reading) untilOutwaited(h Holding) time.Duration {
	ttl := max(h.TTL, h.promised)
	if ttl == Forever {
		return Forever
	}
	return ttl - r.age(h)
}

func (r Reading) age(h Holding) time.Duration {
	if h.Limit == Exclusive {
		return r.Unchanged()
	}
	if i := slices.Index(r.Holdings, h); i >= 0 && i < len(r.Seen.shares) {
		return r.Seen.shares[i].age(r.Now)
	}
	return 0
}

// untilOld is the second rule: by every clock, its last write is older than its TTL plus the allowance.
func (r Reading) untilOld(h Holding) time.Duration {
	ttl, written := max(h.TTL, h.promised), r.lastWrite(h)
	if ttl == Forever || written.IsZero() {
		return Forever
	}
	// Added one at a time: the sum of the durations could overflow.
	return written.Add(ttl).Add(r.Skew).Add(truncation).Sub(r.Now.Earliest)
}

// lastWrite returns the latest time that any clock gave to h's last write, or zero if there is none.
func (r Record) lastWrite(h Holding) time.Time {
	switch {
	case h.Limit != Exclusive && h.Kind != Foreign:
		return h.Renewed.Add(h.clockAhead) // The server's time is that of the last write to any share.
	case r.IsName() && r.managers.specWritten.IsZero():
		return time.Time{} // The times may be those of an earlier lock.
	case r.specTime().IsZero():
		return r.managers.specWritten
	}
	return later(r.managers.specWritten, r.specTime().Add(h.clockAhead))
}

func (r Record) specTime() time.Time { return later(r.Renewed(), r.Acquired()) }

// UntilLapsed returns how long the holder may still count on h: the earliest that it can end.
func (r Reading) UntilLapsed(h Holding) time.Duration {
	if h.TTL == Forever {
		return Forever
	}
	h.promised = 0 // Other implementations go by the spec.
	left, start, written := r.UntilExpired(h), h.Renewed, r.managers.specWritten
	if start.IsZero() || r.Now.Checked && !written.IsZero() && start.After(written.Add(truncation)) {
		start = written // The writer gave no time, or its clock was ahead.
	}
	if start.IsZero() {
		return left
	}
	return min(left, start.Add(h.TTL).Sub(r.Now.Latest))
}

// UntilAdmitted returns how long holds with these limits must wait to be admitted together, if nobody
// renews or leaves. Once they may be, the result is minus the time since then.
func (r Reading) UntilAdmitted(limits ...int) time.Duration {
	if r.Terminating || r.IsName() || !Fits(limits) {
		return Forever
	}
	// Those that will last longest are kept for as long as there is room. The next must expire first.
	limits, wait := slices.Clone(limits), -r.settledFor()
	for _, h := range r.longestFirst() {
		limits = append(limits, h.Limit)
		if !Fits(limits) {
			if left := r.UntilExpired(h); left > 0 || !r.Shared() {
				return left
			}
			return max(r.UntilExpired(h), wait)
		}
	}
	return wait
}

func (r Reading) longestFirst() []Holding {
	if len(r.Holdings) < 2 {
		return r.Holdings
	}
	var left [MaxLimit]time.Duration
	for _, h := range r.Holdings {
		left[h.Slot] = r.UntilExpired(h)
	}
	return slices.SortedStableFunc(slices.Values(r.Holdings), func(a, b Holding) int {
		return cmp.Compare(left[b.Slot], left[a.Slot])
	})
}

// settledFor returns how long nobody has entered or left. It decides only whether waiters have missed their
// turn, so it may trust the wall clock without an allowance.
func (r Reading) settledFor() time.Duration {
	settled := r.Seen.members.age(r.Now)
	// A share's end has no date.
	if last := cmp.Or(r.managers.specWritten, r.freedAt()); !last.IsZero() && !r.Shared() {
		settled = max(settled, r.Now.Earliest.Sub(last.Add(truncation)))
	}
	return settled
}

// freedAt returns the time in the marker of a free Lease, or zero.
func (r Record) freedAt() time.Time {
	text, ok := strings.CutPrefix(r.Annotations[markerKey], freeMarker)
	if !ok || !r.Free() {
		return time.Time{}
	}
	freed, _ := time.Parse(time.RFC3339, text) // An unreadable time is no time.
	return freed
}

// A Blocker is what keeps a caller out.
type Blocker struct {
	Name, Reason string
	Holder       string        // the whole holderIdentity
	Acquired     time.Time     // zero if unknown
	Left         time.Duration // until the caller could be let in
	Terminating  bool          // the Lease is being deleted, and Name is the finalizer that it waits for
}

// Blocker returns the live hold that is first in the way of a hold with this limit, if there is one.
func (r Reading) Blocker(limit int) (Blocker, bool) {
	left := r.UntilAdmitted(limit)
	if r.Terminating {
		return Blocker{Name: strings.Join(r.Finalizers, ", "), Left: time.Second, Terminating: true}, true
	}
	if left <= 0 || len(r.Holdings) == 0 {
		return Blocker{Name: nameUnlocked, Left: left}, left > 0
	}
	h := r.Holdings[max(slices.IndexFunc(r.Holdings, func(h Holding) bool { return r.UntilExpired(h) > 0 }), 0)]
	return h.Blocking(left), true
}

// Blocking describes h as the Blocker of a caller who must wait for left.
func (h Holding) Blocking(left time.Duration) Blocker {
	return Blocker{Name: h.Name(), Reason: h.Reason, Holder: h.Holder, Acquired: h.Acquired, Left: left}
}

func (r Record) specTTL() time.Duration {
	if r.Spec.LeaseDurationSeconds == nil {
		return Forever
	}
	return duration(*r.Spec.LeaseDurationSeconds)
}

func duration(seconds int32) time.Duration {
	if seconds == math.MaxInt32 {
		return Forever
	}
	return time.Duration(max(seconds, 0)) * time.Second
}

func seconds(d time.Duration) int32 {
	if d >= MaxTTL {
		return math.MaxInt32
	}
	return int32((d + time.Second - 1) / time.Second) //nolint:gosec // Below MaxTTL, so it fits.
}

// RoundTTL rounds d up to the whole seconds that a Lease can store.
func RoundTTL(d time.Duration) time.Duration { return time.Duration(seconds(d)) * time.Second }
