package queue

import (
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

// HandOverAge is the age up to which an entry is handed the Lease. A waiter that died within that time of
// joining costs the others its TTL. An older entry may be long dead, and must take the Lease for itself.
const HandOverAge = time.Second

// Release returns the write that ends a Lock's holding. It hands an exclusive hold to the first in line, if
// that one accepts it. If no process waits, it hands it to local, the hold that the Client's next goroutine
// wants, if there is one.
func Release(r record.Reading, own record.Holding, local *record.Hold) *record.Write {
	if own.Limit != record.Exclusive || own.Kind != record.Lock || r.Terminating {
		return r.Release(own, record.Lock, r.Now)
	}
	q := r.Queue()
	i := slices.IndexFunc(q.Entries, func(e record.Entry) bool { return e.Holder != own.Holder })
	switch {
	case i < 0 && local != nil:
		return q.HandOverLocally(*local, r.Now)
	case i >= 0 && q.Entries[i].AcceptsHandOver() && isNew(q.Entries[i], r.Now):
		return q.HandOver(q.Entries[i], r.Now)
	}
	return r.Release(own, record.Lock, r.Now)
}

// isNew reports whether e has only just joined. A refresh does not make it new again.
func isNew(e record.Entry, now record.Now) bool {
	return max(now.Stamp.Sub(e.Written).Abs(), now.Stamp.Sub(e.Arrived()).Abs()) < HandOverAge
}

// Joined returns the waiter after a join that was sent at the given time, and had this reply.
func (w Waiter) Joined(reply record.Record, sent time.Time) Waiter {
	w.firstAt = nil // Those admitted before the join landed could not know of it.
	if _, holds := reply.Find(w.Hold); !holds {
		w.joinReply, w.joinSent = reply, sent
	}
	return w
}

// Handed reports whether r proves that the waiter has been handed the Lease, with time enough to enter. If
// so, it returns the moment from which the hold's validity counts.
//
// A grant that is later than the reply to the join was stored after that join was sent, so no contender's
// count of the TTL began before then. When the news arrived says nothing: it may have been on its way for
// any length of time.
func (w Waiter) Handed(r record.Reading) (validFrom time.Time, ok bool) {
	later, known := r.Follows(w.joinReply)
	proven := known && later && r.UID == w.joinReply.UID
	fresh := r.Now.Local.Sub(w.joinSent) < w.Hold.Validity()/3
	return w.joinSent, proven && fresh && r.Grants(w.Hold)
}
