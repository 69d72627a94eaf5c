package record

import (
	"hash/maphash"
	"slices"
	"time"
)

// A Sighting says since when this process has seen each part of a Lease unchanged, on its monotonic clock.
// It keeps hashes, because a holder's name can be of any size.
type Sighting struct {
	version mark   // the spec
	members mark   // who is on the Lease; the same as version unless it has shares
	shares  []mark // in the order of Holdings
}

type mark struct {
	hash  uint64
	since time.Time
}

var hashSeed = maphash.MakeSeed()

// Sight returns the Sighting of a Record that arrived at the given time.
func Sight(r Record, at time.Time) Sighting {
	version := mark{maphash.Comparable(hashSeed, r.Version()), at}
	if !r.Shared() {
		return Sighting{version: version, members: version}
	}
	type state struct {
		group, text string
		slot        int
	}
	type member struct {
		before      uint64
		admission   int32
		slot, limit int
	}
	s := Sighting{version: version, members: mark{maphash.String(hashSeed, r.Holder()), at}}
	for _, h := range r.Holdings {
		s.shares = append(s.shares, mark{maphash.Comparable(hashSeed, state{r.Holder(), h.text, h.Slot}), at})
		s.members.hash = maphash.Comparable(hashSeed, member{s.members.hash, h.admission, h.Slot, h.Limit})
	}
	return s
}

// After returns s, with each part that an earlier Sighting also has dated back to that one.
func (s Sighting) After(earlier Sighting) Sighting {
	s.version, s.members = s.version.after(earlier.version), s.members.after(earlier.members)
	s.shares = slices.Clone(s.shares)
	for i := range s.shares {
		for _, old := range earlier.shares {
			s.shares[i] = s.shares[i].after(old)
		}
	}
	return s
}

func (m mark) after(earlier mark) mark {
	if m.hash == earlier.hash && !earlier.since.IsZero() && earlier.since.Before(m.since) {
		return earlier
	}
	return m
}

// age is never negative, although a sighting from outside a synctest bubble lies in that bubble's future.
func (m mark) age(now Now) time.Duration {
	if m.since.IsZero() {
		return 0
	}
	return max(now.Local.Sub(m.since), 0)
}
