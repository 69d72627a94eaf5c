package leaselock

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/leaselock/leaselock/internal/hold"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
	"github.com/leaselock/leaselock/internal/waitlist"
)

var errUpgrade = invalid("the context holds this key as a share, so taking it exclusively would wait for itself: " +
	"release the share first, or take the exclusive Lock first")

// A counter counts the entries into one hold. The hold ends when the count is back at zero.
type counter struct {
	*hold.Hold
	renewBelow time.Duration
	ask        *waitlist.Ask // which may want the Lease again; nil outside a Waitlist

	mu    sync.Mutex
	count int
}

// Depth returns the count. It is zero for a nil counter.
func (c *counter) Depth() int {
	if c == nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.count
}

// reenter renews the hold and counts up, for a Lock with this limit. If the hold has been released it does
// neither, which is no error.
func (c *counter) reenter(ctx context.Context, limit int) (entered bool, err error) {
	err = c.Err()
	switch {
	case err != nil:
	case limit == record.Exclusive && c.Limit != record.Exclusive:
		err = errUpgrade
	case ctx.Err() != nil:
		err = txn.Interrupted(ctx, nil)
	case c.renewBelow == 0 || c.TTLLeft() <= c.renewBelow:
		err = c.Renew(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.count == 0 && !errors.Is(err, ErrLost) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	c.count++
	return true, nil
}

// exit counts down, and at zero ends the hold. ran says whether the caller's code has been inside.
func (c *counter) exit(ctx context.Context, ran bool) error {
	c.mu.Lock()
	count := c.count
	c.count = max(count-1, 0)
	c.mu.Unlock()
	switch count {
	case 0:
		return hold.ErrNone
	case 1:
		return c.End(ctx, ran, c.ask.Keep)
	}
	if err := c.Err(); errors.Is(err, ErrLost) {
		return err
	}
	return nil
}

// carried returns the hold that ctx carries on l's key, or nil.
func (l *Lock) carried(ctx context.Context) *counter {
	c, _ := hold.Find(ctx, l.request.ID()).(*counter)
	return c
}

// owned is carried, or else the latest hold of a Lock that has WithSharedCount.
func (l *Lock) owned(ctx context.Context) *counter { return cmp.Or(l.carried(ctx), l.shared.Load()) }

// inUse is owned, except that a WithSharedCount hold counts only until its last Release.
func (l *Lock) inUse(ctx context.Context) *counter {
	if c := l.owned(ctx); c.Depth() > 0 || c == l.carried(ctx) {
		return c
	}
	return nil
}

// A call is one Acquire or TryAcquire.
type call struct {
	wait bool
	ask  *waitlist.Ask // nil outside a Waitlist
	seen txn.View      // the Lease that has refused it, if the server has
}

// acquire returns the caller's hold, counted up, or else a new one.
func (l *Lock) acquire(ctx context.Context, by *call) (*counter, error) {
	if l.settings.acquireTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.settings.acquireTimeout)
		defer cancel()
	}
	c, opened, err := l.enter(ctx, by)
	l.request.Observer.Asked(record.Lock, outcome(ctx, opened, err))
	return c, err
}

func (l *Lock) enter(ctx context.Context, by *call) (c *counter, opened bool, err error) {
	c = l.carried(ctx)
	for {
		if c != nil {
			if entered, err := c.reenter(ctx, l.settings.limit); entered || err != nil {
				return c, false, err
			}
		}
		if !l.settings.sharedCount {
			defer l.request.Observer.Waiting()()
			c, err = l.open(ctx, by)
			return c, true, err
		}
		c, opened, err = l.sharedHold(ctx, by)
		if opened || err != nil {
			return c, opened, err
		}
	}
}

// sharedHold returns the Lock's current hold, or opens one. Goroutines that arrive while one is being opened
// wait for that one.
func (l *Lock) sharedHold(ctx context.Context, by *call) (c *counter, opened bool, err error) {
	if c := l.shared.Load(); c.Depth() > 0 {
		return c, false, nil
	}
	defer l.request.Observer.Waiting()()
	opening := ctx.Err() == nil && (l.opening.TryAcquire(1) || by.wait && l.opening.Acquire(ctx, 1) == nil)
	if opening {
		defer l.opening.Release(1)
	}
	if c := l.shared.Load(); c.Depth() > 0 {
		return c, false, nil
	}
	if !opening && ctx.Err() != nil {
		return nil, false, txn.Interrupted(ctx, l.request.Refusal())
	}
	if !opening {
		return nil, false, l.request.Refusal()
	}
	c, err = l.open(ctx, by)
	if err == nil {
		l.shared.Store(c)
	}
	return c, true, err
}

// open gets the Lease, and begins a hold at count 1.
func (l *Lock) open(ctx context.Context, by *call) (*counter, error) {
	tenure, seen, err := by.ask.Get(ctx, l.request, by.wait)
	if err != nil {
		by.seen = seen
		return nil, err
	}
	h := hold.Begin(ctx, tenure, hold.Config{
		Limit: l.settings.limit, MaxHold: l.settings.maxHold, Observer: l.request.Observer, Health: &l.client.health,
	})
	return &counter{Hold: h, renewBelow: l.settings.renewBelow, ask: by.ask, count: 1}, nil
}

// release counts down on the caller's hold.
func (l *Lock) release(ctx context.Context) error {
	err := hold.ErrNone
	if c := l.owned(ctx); c != nil {
		err = c.exit(ctx, true)
	}
	if errors.Is(err, ErrNotHeld) {
		l.request.Observer.ReleaseWithoutHold(ctx, err)
	}
	return err
}
