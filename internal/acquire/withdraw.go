package acquire

import (
	"context"
	"time"

	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	// withdrawTime is how long the caller waits for that to be taken back.
	withdrawTime = 500 * time.Millisecond
	// slowWithdrawTime is how long it goes on without the caller. What is left after that expires by itself.
	slowWithdrawTime = 5 * time.Second
)

// withdraw takes back whatever a failed attempt may have written, and passes on a Lease that it was handed.
// It is a courtesy: nothing renews what is left.
func (c *contender) withdraw(ctx context.Context) {
	from := c.view.Hint()
	switch _, holds := from.Find(c.hold); {
	case holds:
	case c.unsure:
		from = from.Stale()
	case !c.waiter.MayBeQueued():
		return
	}
	c.req.Lines.Background(withdrawTime, func() error { return c.takeOff(ctx, from, c.unsure) })
}

// sweepAfter deals with a join that had no answer, and so may land after its waiter has gone. Until it is too old
// for that, such an entry can be handed the Lease, which would then be stuck for a TTL.
func (c *contender) sweepAfter(ctx context.Context, joinSent time.Time) {
	from := c.view.Stale()
	c.req.Lines.later(queue.HandOverAge-time.Since(joinSent), func() error {
		if c.req.Lines.uses(c.req.Lease.Key, c.hold.Holder) {
			return nil
		}
		return c.takeOff(ctx, from, true)
	})
}

// takeOff removes the contender's hold and its entry from the Lease.
func (c *contender) takeOff(ctx context.Context, from txn.View, unsure bool) error {
	limit, lease := slowWithdrawTime, c.req.Lease
	if from.UID == "" {
		limit = withdrawTime // On a fake, a goroutine that is left would fail the caller's synctest bubble.
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	policy := txn.Policy{Timeout: limit, Urgent: true}
	res, err := lease.Run(ctx, policy, from, func(v txn.View, _ txn.Facts) (*record.Write, error) {
		if own, holds := v.Find(c.hold); holds {
			return queue.Release(v.Reading, own, nil), nil
		}
		q := v.Queue()
		if _, queued := q.Find(c.hold.Holder); queued && q.Open() {
			return q.Leave(c.hold.Holder), nil
		}
		return nil, nil
	})
	if err != nil || unsure {
		lease.Memory.Orphan(c.hold.Holder)
	}
	if err == nil && res.Source == txn.Written && c.req.DeleteOnRelease {
		_ = lease.DeleteIfUnused(ctx, res.View) // Prune can do it later.
	}
	return err
}
