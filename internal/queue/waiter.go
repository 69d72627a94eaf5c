package queue

import (
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

// A Waiter is the state of one Acquire between its decisions.
type Waiter struct {
	Hold     record.Hold
	Arrived  time.Time     // by the local clock
	Patience time.Duration // the most grace that it can afford
	Slot     int           // the slot that it has, or would like

	ticket int64 // zero until it has a place in line
	joined bool  // it has seen its own entry
	passed bool  // it has missed its turn, and had that entry dropped

	yields    int // how often a slow read alone has kept it from trying
	racesLost int // before it stayed out for a slow read

	// The reply to its last join, which showed that it did not hold yet, and when that join was sent.
	joinReply record.Record
	joinSent  time.Time
}

// Next decides for a waiter. pick is a random number.
func (w Waiter) Next(r record.Reading, load Load, pick int) (Waiter, Step, error) {
	q := r.Queue()
	own, queued := q.Find(w.Hold.Holder)
	w.passed = w.passed || w.joined && !queued
	w.joined = w.joined || queued

	step, err := w.takeOrWait(r, q, q.Ahead(record.Entry{Ticket: w.ticket, Holder: w.Hold.Holder}))
	if err != nil || !q.Open() {
		return w, step, err
	}
	mayJoin := !queued && w.findsRoom(q, load)
	switch {
	case w.yieldsTo(load, step):
		return w.yielded(load), Step{Blocker: step.Blocker, Outside: true, Wake: record.Forever}, nil
	case mayJoin && (step.Action == Wait || w.keepsLosing(load)):
		if w.ticket == 0 {
			w.ticket = q.NextTicket(r.Now.Stamp)
		}
		w.Slot = q.FreeSlot(w.Slot, load.choose(q.Room(), pick))
		step.Action, step.Write = Join, q.Join(w.entry(r))
	case step.Action == Take:
		// It is the waiter's turn.
	case queued:
		w.Slot = own.Slot
		step = w.refreshing(r, q, own, step)
	default: // There is no room.
		step.Outside = true
		if !w.joined {
			w.ticket = 0
		}
	}
	return w, step, nil
}

// refreshing returns step, changed so as to keep the waiter's own entry fresh. Under shares the Lease may never
// be free, so nobody would pass a dead entry. There, entries go stale instead.
func (w Waiter) refreshing(r record.Reading, q record.Queue, own record.Entry, step Step) Step {
	if !r.Shared() {
		return step
	}
	if due := w.Hold.TTL/3 - r.Now.Stamp.Sub(own.Written).Abs(); due > 0 {
		step.Wake = min(step.Wake, due)
	} else {
		step.Action, step.Write = Join, q.Join(w.entry(r))
	}
	return step
}

// MayBeQueued reports whether the waiter has ever tried to join, and kept its ticket.
func (w Waiter) MayBeQueued() bool { return w.ticket != 0 }

func (w Waiter) entry(r record.Reading) record.Entry {
	return record.Entry{Ticket: w.ticket, Holder: w.Hold.Holder, Written: r.Now.Stamp, TTL: w.Hold.TTL, Limit: w.Hold.Limit, Slot: w.Slot}
}
