// Package queue decides whose turn it is. It is pure: each function takes a Reading, and any random number
// that it needs, and returns what to do.
//
// The queue is advice. Whatever it decides, a write applies only if the Lease admits the hold.
package queue

import (
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

// formerEntryLife is how long an entry of format 1, which is never refreshed, holds shares back.
const formerEntryLife = time.Minute

// Action is what a waiter does next.
type Action int

// The actions.
const (
	Wait Action = iota
	Take
	Join
)

// A Step is one decision.
type Step struct {
	Action Action
	Write  *record.Write // nil for Wait

	// The rest is set unless the Action is Take.
	Blocker record.Blocker // its Left is the time until the caller's turn, should nothing change
	Ahead   []record.Entry
	Outside bool          // the caller stays out of the queue, which is full or swamped
	Wake    time.Duration // when to decide again, should nothing change
}

// Grace returns how long a waiter with this many ahead of it leaves an available Lease to them.
// One dead waiter costs less than a second, and a full queue of them 3/5 of the TTL at most.
func Grace(ahead int, ttl time.Duration) time.Duration {
	if ahead == 0 {
		return 0
	}
	// The first step is long enough for a waiter that polls, or is far away. The rest only keep the order.
	first := min(800*time.Millisecond, ttl/3)
	step := min(250*time.Millisecond, (ttl/5*3-first)/record.Slots)
	return first + time.Duration(ahead-1)*step
}

// Try decides for a caller that does not wait.
//
// Such a caller ignores the queue, unless it is told to go inTurn. A share always heeds the waiters that may be
// alive, or a stream of shares could keep a writer out for good.
func Try(r record.Reading, h record.Hold, inTurn bool) (Step, error) {
	q, share := r.Queue(), h.Limit != record.Exclusive
	var ahead []record.Entry
	switch {
	case inTurn, share && r.Shared() && r.UntilAdmitted(record.Exclusive) > 0:
		ahead = q.Entries
	case share:
		// A grace counts from first sight, so an old entry would refuse every process that tries only once.
		ahead = slices.DeleteFunc(slices.Clone(q.Entries), func(e record.Entry) bool {
			life, age := lifeAndAge(r, e)
			return age >= life
		})
	}
	return Waiter{Hold: h, Patience: record.Forever}.takeOrWait(r, q, ahead)
}

// TakeTurn decides for a caller whose turn has been kept for it by a hold that r counts as ended.
func TakeTurn(r record.Reading, h record.Hold) (Step, error) {
	return Waiter{Hold: h}.takeOrWait(r, r.Queue(), nil)
}

// takeOrWait lets the waiter in if it fits together with all who are ahead of it, or if they have all had
// their chance and missed it.
func (w Waiter) takeOrWait(r record.Reading, q record.Queue, ahead []record.Entry) (Step, error) {
	var dead, live []record.Entry
	wake, limits := record.Forever, []int{w.Hold.Limit}
	for _, e := range ahead {
		if left := w.untilStale(r, e); left > 0 {
			live, limits, wake = append(live, e), append(limits, e.Limit), min(wake, left)
		} else {
			dead = append(dead, e)
		}
	}
	turn, passed := r.UntilAdmitted(limits...), dead
	if turn > 0 && len(live) > 0 {
		// The lowest limit is the last to be admitted. An impatient waiter may skip the steps that keep the
		// order, but never the one that the first in line needs.
		if missed := r.UntilAdmitted(slices.Min(limits)); missed != record.Forever {
			grace := min(Grace(len(live), w.Hold.TTL), max(w.Patience, Grace(1, w.Hold.TTL)))
			turn, passed = min(turn, missed+grace), ahead
		}
	}
	if turn <= 0 {
		take, err := r.Take(w.Hold)
		if err != nil {
			return Step{}, err
		}
		return Step{Action: Take, Write: q.Clearing(take, w.Hold.Holder, passed)}, nil
	}
	blocker, held := r.Blocker(w.Hold.Limit)
	if !held {
		blocker = record.Blocker{Name: live[0].Name(), Holder: live[0].Holder, Left: min(turn, wake)} // It is left to the first in line.
	}
	return Step{Blocker: blocker, Ahead: live, Wake: min(turn, wake)}, nil
}

// untilStale returns how long an entry still counts, if it is not refreshed. Only under shares must it be.
func (w Waiter) untilStale(r record.Reading, e record.Entry) time.Duration {
	if !r.Shared() {
		return record.Forever
	}
	life, age := lifeAndAge(r, e)
	if e.TTL == 0 && !w.Arrived.IsZero() {
		age = min(age, r.Now.Local.Sub(w.Arrived))
	}
	return life - min(age, r.Now.Stamp.Sub(r.Acquired()).Abs())
}

// lifeAndAge returns how long an entry holds shares back after it is written, and how long ago that was.
func lifeAndAge(r record.Reading, e record.Entry) (life, age time.Duration) {
	if e.TTL == 0 {
		return formerEntryLife, r.Now.Stamp.Sub(time.UnixMicro(e.Ticket)).Abs()
	}
	return e.TTL, r.Now.Stamp.Sub(e.Written).Abs()
}
