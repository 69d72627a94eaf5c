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

// Try decides for a caller that does not wait. With inTurn it overtakes nobody.
//
// Otherwise an exclusive hold goes ahead of the queue, and so does a share that leaves room for all who are in it.
// But neither goes ahead of a waiter that has been overtaken already, or a stream of tries could starve that.
func Try(r record.Reading, h record.Hold, inTurn bool) (Step, error) {
	w, q := Waiter{Hold: h, Patience: record.Forever}, r.Queue()
	live, limits := w.live(r, q, q.Entries)
	if !inTurn && (h.Limit == record.Exclusive || r.UntilAdmitted(limits...) <= 0) &&
		!slices.ContainsFunc(live, func(e record.Entry) bool { return e.Allowance > 0 }) {
		return w.takeOrWait(r, q, nil)
	}
	return w.takeOrWait(r, q, q.Entries)
}

// TakeTurn decides for a caller whose turn has been kept for it by a hold that r counts as ended.
func TakeTurn(r record.Reading, h record.Hold) (Step, error) {
	return Waiter{Hold: h}.takeOrWait(r, r.Queue(), nil)
}

// takeOrWait lets the waiter in once nobody is ahead of it, or all who are have had their chance and missed it.
// So shares enter one after another too: each admission would fail the write of any other in flight.
func (w Waiter) takeOrWait(r record.Reading, q record.Queue, ahead []record.Entry) (Step, error) {
	live, limits := w.live(r, q, ahead)
	turn := r.UntilAdmitted(slices.Min(limits)) // The lowest limit is the last to be admitted.
	wake := record.Forever
	if len(live) > 0 && turn != record.Forever {
		turn += w.graceFor(live)
	}
	if turn <= 0 {
		take, err := r.Take(w.Hold)
		if err != nil {
			return Step{}, err
		}
		return Step{Action: Take, Write: q.Clearing(take, w.Hold.Holder, ahead)}, nil
	}
	for _, e := range live {
		wake = min(wake, w.untilStale(r, q, e))
	}
	blocker, held := r.Blocker(w.Hold.Limit)
	if !held { // It is left to the first in line.
		blocker = record.Blocker{Name: live[0].Name(), Holder: live[0].Holder, Left: min(turn, wake)}
	}
	return Step{Blocker: blocker, Ahead: live, Wake: min(turn, wake)}, nil
}

// live returns the entries that still count, and their limits together with the waiter's own.
func (w Waiter) live(r record.Reading, q record.Queue, entries []record.Entry) (live []record.Entry, limits []int) {
	limits = []int{w.Hold.Limit}
	for _, e := range entries {
		if w.untilStale(r, q, e) > 0 {
			live, limits = append(live, e), append(limits, e.Limit)
		}
	}
	return live, limits
}

// graceFor returns how long the waiter leaves an available Lease to those ahead. An impatient one may skip the
// steps that keep the order, but never the time that the first in line needs, or that any has asked for.
func (w Waiter) graceFor(ahead []record.Entry) time.Duration {
	var allowance time.Duration
	for _, e := range ahead {
		allowance = max(allowance, e.Allowance)
	}
	return allowance + min(Grace(len(ahead), w.Hold.TTL), max(w.Patience, Grace(1, w.Hold.TTL)))
}

// untilStale returns how long an entry still counts, if it is not refreshed. Only under shares must it be.
func (w Waiter) untilStale(r record.Reading, q record.Queue, e record.Entry) time.Duration {
	if !r.Shared() {
		return record.Forever
	}
	ageOf := func(t time.Time) time.Duration { return r.Now.Stamp.Sub(t).Abs() }
	life, age := e.TTL, ageOf(e.Written)
	if e.TTL == 0 {
		// Format 1 does not refresh its entry. But it joins again when it is dropped, which dates the queue.
		life, age = formerEntryLife, min(ageOf(e.Arrived()), ageOf(q.Written()))
		if !w.Arrived.IsZero() {
			age = r.Now.Local.Sub(w.Arrived) // A waiter's own refreshes date the queue too, so it goes by its own wait.
		}
	}
	return life - min(age, ageOf(r.Acquired()))
}
