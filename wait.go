package leaselock

import (
	"context"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	minPoll = 20 * time.Millisecond
	maxPoll = 480 * time.Millisecond
	// maxSilence is the longest that a quiet watch is believed.
	maxSilence = 10 * time.Second
)

// await sleeps until it is worth deciding again, and returns the view to decide on.
func (c *contender) await(ctx context.Context, v view) view {
	if c.feed == nil {
		c.feed = c.client.store.Follow(ctx, v.Record)
	}
	var changes = c.feed.Changes()
	due, stale := time.NewTimer(c.untilExpired(v)), time.NewTimer(jitter(c.readInterval(v)))
	defer due.Stop()
	defer stale.Stop()
	for {
		select {
		case <-ctx.Done():
			return v
		case <-due.C:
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
	if !c.feed.Broken() {
		return min(c.ttl/2, maxSilence)
	}
	// A hold that has lasted long is likely to go on.
	return clamp(time.Since(v.since)/2, minPoll, maxPoll)
}

func (c *contender) stopWatching() {
	if c.feed != nil {
		c.feed.Stop()
		c.feed = nil
	}
}
