package leaselock

import (
	"context"
	"math/rand/v2"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

const (
	// minPoll is the shortest time between the reads of a first-in-line that cannot watch.
	minPoll = 20 * time.Millisecond
	// maxSilence is the longest that a quiet watch is believed.
	maxSilence = 10 * time.Second

	// A waiter that finds the queue full backs off between these two.
	minOutside = 400 * time.Millisecond
	maxOutside = 4 * time.Second
	// roomAfterRace is how many slots must be free for a waiter that has just lost a race to try again.
	// With fewer, a crowd would keep colliding on the last ones.
	roomAfterRace = record.Slots / 4

	// minGrace is what those ahead are allowed by even the most impatient waiter.
	minGrace = 100 * time.Millisecond
)

// A waiter is the part of a contender that stands in the Lease's queue and sleeps until its turn.
type waiter struct {
	place    record.Waiter // its Ticket is zero until it has a place in line
	arrived  time.Time
	patience time.Duration // the most grace that it allows

	ahead   int           // how many were in front of it at the last decision
	turn    time.Duration // how long it then had to wait, should nothing change
	outside bool          // whether the queue then had no room for it
	joined  bool          // whether it has ever seen its own entry
	passed  bool          // whether it has ever missed its turn, and had that entry dropped

	feed *store.Feed // nil while it does not watch
}

func newWaiter(ctx context.Context, holder string) waiter {
	w := waiter{place: record.Waiter{Holder: holder}, arrived: time.Now(), patience: record.Forever}
	if deadline, ok := ctx.Deadline(); ok {
		// Otherwise one dead entry would keep out, for good, callers whose time-out is under the grace.
		w.patience = max(time.Until(deadline)/2, minGrace)
	}
	return w
}

// inLine returns the write that takes the Lease if it is this waiter's turn, the write that joins the queue
// if it should, or nil.
func (c *contender) inLine(v view, q record.Queue) *record.Write {
	c.ahead, c.turn = q.Ahead(c.place), c.untilExpired(v)
	if c.turn != record.Forever {
		c.turn += min(record.Grace(c.ahead, c.ttl), c.patience)
	}
	if c.turn <= 0 {
		return q.Take(c.hold, c.ahead, c.now().Stamp)
	}
	queued := q.Has(c.place.Holder)
	c.outside, c.passed = false, c.passed || c.joined && !queued
	switch {
	case queued:
		c.joined = true
	case !q.Open():
	case q.Room() == 0 || c.raced && !c.joined && q.Room() < roomAfterRace:
		if c.outside = true; !c.joined {
			c.place.Ticket = 0
		}
	default:
		if c.place.Ticket == 0 {
			c.place.Ticket = q.NextTicket(c.now().Stamp)
		}
		return q.Join(c.place, rand.N(q.Room()))
	}
	return nil
}

// await sleeps until it is worth deciding again, and returns the view to decide on.
func (c *contender) await(ctx context.Context, v view) view {
	c.raced = false
	var changes <-chan *coordinationv1.Lease
	if c.outside {
		c.stopWatching()
	} else {
		if c.feed == nil {
			c.feed = c.client.store.Follow(ctx, v.Record)
		}
		changes = c.feed.Changes()
	}
	turn, stale := time.NewTimer(c.turn), time.NewTimer(c.readInterval(v))
	defer turn.Stop()
	defer stale.Stop()
	for {
		select {
		case <-ctx.Done():
			return v
		case <-turn.C:
			return v
		case <-stale.C:
		case lease := <-changes:
			if lease == nil {
				break
			}
			r := record.Parse(lease)
			follows, known := r.Follows(v.Record)
			if known && follows {
				return c.observe(r, v)
			}
			if known {
				continue // A read or a reply has overtaken this event.
			}
		}
		v.source = unread
		return v
	}
}

// readInterval returns how long to go without news before reading the Lease again.
func (c *contender) readInterval(v view) time.Duration {
	switch {
	case c.outside:
		// The longer the queue has been full, the larger the crowd is likely to be.
		longest := clamp(time.Since(c.arrived), minOutside, maxOutside)
		return jitter(min(longest, c.ttl/4))
	case c.feed.Broken(), c.passed: // A missed turn is the only sign of a watch that is silent or late.
		// A hold that has lasted long is likely to go on. Even so, look again before those behind pass.
		soonest := minPoll * time.Duration(1+c.ahead)
		return jitter(clamp(time.Since(v.since)/2, soonest, record.Grace(1, c.ttl)*3/5))
	}
	return jitter(min(c.ttl/2, maxSilence))
}

func (w *waiter) stopWatching() {
	if w.feed != nil {
		w.feed.Stop()
		w.feed = nil
	}
}
