package queue

import (
	"time"

	"k8s.io/utils/ptr"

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
	queued bool  // it has seen that last time
	passed bool  // it has missed its turn, and had that entry dropped

	// allowance is what its entry asks for. It doubles each time that the waiter is overtaken, so it comes to
	// cover a connection of any slowness.
	allowance time.Duration
	firstAt   *int32 // the Lease's count of admissions when the waiter was first in line, if it is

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
	dropped := w.queued && !queued
	w.passed = w.passed || dropped
	w.queued, w.joined = queued, w.joined || queued

	step, err := w.takeOrWait(r, q, q.Ahead(record.Entry{Ticket: w.ticket, Holder: w.Hold.Holder}))
	if err != nil || !q.Open() {
		return w, step, err
	}
	w = w.noting(r, step, dropped)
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
	case queued && own.Allowance < w.allowance:
		w.Slot = own.Slot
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

// noting returns the waiter with a larger allowance if it has been overtaken: its entry has been dropped, or others
// keep being admitted while it is first in line. One admission may just have crossed its join.
func (w Waiter) noting(r record.Reading, step Step, dropped bool) Waiter {
	admissions := ptr.Deref(r.Spec.LeaseTransitions, 0)
	first := w.queued && len(step.Ahead) == 0
	overtaken := dropped || first && w.firstAt != nil && admissions-*w.firstAt > 1
	if overtaken {
		w.allowance = min(max(2*w.allowance, Grace(1, w.Hold.TTL)), w.Hold.TTL).Truncate(time.Millisecond)
	}
	if !first {
		w.firstAt = nil
	} else if w.firstAt == nil || overtaken {
		w.firstAt = &admissions
	}
	return w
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
	return record.Entry{
		Ticket: w.ticket, Holder: w.Hold.Holder, Written: r.Now.Stamp, TTL: w.Hold.TTL, Limit: w.Hold.Limit,
		Allowance: w.allowance, Slot: w.Slot,
	}
}
