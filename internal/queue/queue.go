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

const (
	// roomAfterRace is how many slots must be free for a waiter that has just lost a race to try again.
	// With fewer, a crowd would keep colliding on the last ones.
	roomAfterRace = record.Slots / 4
	// racesBeforeJoining is how many races a waiter loses before it queues even for a Lease that looks free.
	// One that is far from the server would otherwise never find it free for long enough.
	racesBeforeJoining = 2

	// The server starts a patch over whenever another lands first, so a crowd's joins can keep the holder's
	// release from landing for seconds. A slow read is the sign of such a crowd.
	//
	// slowRead is the time after which a newcomer stays out of the queue, and comes back later.
	slowRead = 300 * time.Millisecond
	// After a read slower than quickRead, a waiter picks from only oneSlotRead/took slots. Joins for one slot all
	// end when the first lands, while joins for different ones keep starting each other over.
	quickRead   = 100 * time.Millisecond
	oneSlotRead = 500 * time.Millisecond

	// formerEntryLife is how long an entry of format 1, which is never refreshed, holds shares back.
	formerEntryLife = time.Minute
)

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
// Such a caller ignores the queue, unless it is told to go inTurn. A share that would join other shares
// always does, or a stream of them could keep a writer out for good.
func Try(r record.Reading, h record.Hold, inTurn bool) (Step, error) {
	q := r.Queue()
	var ahead []record.Entry
	if inTurn || h.Limit != record.Exclusive && r.Shared() && r.UntilAdmitted(record.Exclusive) > 0 {
		ahead = q.Entries
	}
	return Waiter{Hold: h, Patience: record.Forever}.takeOrWait(r, q, ahead)
}

// TakeTurn decides for a caller whose turn has been kept for it by a hold that r counts as ended.
func TakeTurn(r record.Reading, h record.Hold) (Step, error) {
	return Waiter{Hold: h}.takeOrWait(r, r.Queue(), nil)
}

// Load is what a waiter has met since it last slept.
type Load struct {
	Races    int           // how many it has lost
	ReadTook time.Duration // zero if it has not read
}

// choices returns how many of the free slots to pick from.
func (l Load) choices(free int) int {
	if l.ReadTook <= quickRead {
		return free
	}
	return min(max(int(oneSlotRead/l.ReadTook), 1), free)
}

// Next decides for a waiter. pick is a random number.
func (w Waiter) Next(r record.Reading, load Load, pick int) (Waiter, Step, error) {
	q := r.Queue()
	own, queued := q.Find(w.Hold.Holder)
	w.passed, w.joined = w.passed || w.joined && !queued, w.joined || queued
	step, err := w.takeOrWait(r, q, q.Ahead(record.Entry{Ticket: w.ticket, Holder: w.Hold.Holder}))
	room := q.Room() > 0 && (load.Races == 0 || w.joined || q.Room() >= roomAfterRace)
	switch {
	case err == nil && q.Open() && w.yieldsTo(load, step):
		if w.racesLost += load.Races; load.Races == 0 {
			w.yields++
		}
		step = Step{Blocker: step.Blocker, Outside: true, Wake: record.Forever}
	case err != nil, !q.Open(), step.Action == Take && (queued || !room || w.racesLost+load.Races < racesBeforeJoining):
	case queued:
		w.Slot = own.Slot
		if !r.Shared() {
			break
		}
		// Under shares the Lease may never be free, so nobody would pass a dead entry. Live ones are refreshed.
		if due := w.Hold.TTL/3 - r.Now.Stamp.Sub(own.Written).Abs(); due > 0 {
			step.Wake = min(step.Wake, due)
		} else {
			step.Action, step.Write = Join, q.Join(w.entry(r))
		}
	case !room:
		if step.Outside = true; !w.joined {
			w.ticket = 0
		}
	default:
		if w.ticket == 0 {
			w.ticket = q.NextTicket(r.Now.Stamp)
		}
		w.Slot = q.FreeSlot(w.Slot, pick%load.choices(q.Room()))
		step.Action, step.Write = Join, q.Join(w.entry(r))
	}
	return w, step, err
}

// yieldsTo reports whether a newcomer should spare a swamped server the write of step.
func (w Waiter) yieldsTo(load Load, step Step) bool {
	switch {
	case w.joined:
		return false
	case load.Races > 0:
		return load.ReadTook > slowRead
	case step.Action == Take && w.yields == 0:
		return false // It has seen no sign of anyone else.
	}
	return load.ReadTook > slowRead<<w.yields // So a server that is always slow only delays it.
}

// MayBeQueued reports whether the waiter has ever tried to join, and kept its ticket.
func (w Waiter) MayBeQueued() bool { return w.ticket != 0 }

func (w Waiter) entry(r record.Reading) record.Entry {
	return record.Entry{Ticket: w.ticket, Holder: w.Hold.Holder, Written: r.Now.Stamp, TTL: w.Hold.TTL, Limit: w.Hold.Limit, Slot: w.Slot}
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
	life, age := e.TTL, r.Now.Stamp.Sub(e.Written).Abs()
	if e.TTL == 0 {
		life, age = formerEntryLife, r.Now.Stamp.Sub(time.UnixMicro(e.Ticket)).Abs()
		if !w.Arrived.IsZero() {
			age = min(age, r.Now.Local.Sub(w.Arrived))
		}
	}
	return life - min(age, r.Now.Stamp.Sub(r.Acquired()).Abs())
}
