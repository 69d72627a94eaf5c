package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	// lingerTime is how long a write in flight is heard out after the caller has given up. Its reply
	// tells whether there is anything to take back.
	lingerTime = 200 * time.Millisecond
	// withdrawTime limits taking it back. What is left after that expires by itself.
	withdrawTime = 500 * time.Millisecond
)

var errUndone = errors.New("the server accepted a write but stored something else: " +
	"exempt the Lease's spec and its leaselock/ annotations from mutating admission")

// A contender is one attempt to get a Lock's Lease. Its grant is always the reply to its own conditional
// write: what it reads or watches only decides when to try.
type contender struct {
	*exchange
	waiter
	hold record.Hold
	line *line
	wait bool

	held  *HeldError // the last refusal
	fault error      // the last failed request since
}

// contend gets the Lease for the goroutine at the front of ln, and returns the reply that granted it.
func contend(ctx context.Context, t *target, ln *line, wait bool) (view, error) {
	holder := record.LockHolder(t.identity, newNonce())
	c := &contender{
		exchange: t.exchange(clamp(t.validity(), time.Second, requestTimeout)),
		hold:     t.lockHold(holder),
		waiter:   newWaiter(ctx, holder),
		line:     ln,
		wait:     wait,
	}
	c.onFault = func(err error) { c.fault = err }
	c.staggered = wait
	var stop func()
	c.writeCtx, stop = linger(ctx)
	defer stop()

	v, err := c.pursue(ctx)
	c.stopWatching()
	if ctx.Err() != nil && (err == nil || errors.Is(err, ctx.Err())) {
		err = interrupted(ctx, c.obstacle())
	}
	if err != nil {
		c.withdraw(ctx, v)
	}
	return v, err
}

// linger returns a context that ends lingerTime after ctx does.
func linger(ctx context.Context) (context.Context, func()) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		sleep(later, lingerTime)
		cancel()
	})
	return later, func() {
		stop()
		cancel()
	}
}

func (c *contender) pursue(ctx context.Context) (view, error) {
	v, slowGrants := c.recall(), 0
	for ctx.Err() == nil {
		var err error
		switch v, err = c.run(ctx, v, c.decide); {
		case err == nil && c.holds(v):
			// A slow reply has used up much of the hold's time. Renew before handing it over.
			if age := time.Since(v.sent); age < c.validity()/2 || slowGrants > 0 && age < c.validity() {
				return v, nil
			}
			if slowGrants++; slowGrants > 1 {
				return v, fmt.Errorf("the server takes longer to answer than a TTL of %v allows: raise it", c.ttl)
			}
		case err == nil && v.Queue().Has(c.hold.Holder): // It has joined the queue.
		case err == nil:
			return v, errUndone
		case !c.wait || ctx.Err() != nil:
			if c.wait && (errors.Is(err, ErrHeld) || passing(err)) {
				err = ctx.Err()
			}
			return v, err
		case errors.Is(err, ErrHeld):
			v = c.await(ctx, v)
		case passing(err):
			sleep(ctx, jitter(c.timeout/4))
			v.source = unread
		default:
			return v, err
		}
	}
	return v, ctx.Err()
}

func (c *contender) holds(v view) bool { return v.Holder() == c.hold.Holder }

func (c *contender) decide(v view) (*record.Write, error) {
	if c.holds(v) {
		// A reply was lost. Our name proves only a past hold, so confirm it.
		return v.Renew(c.hold, c.now().Stamp), nil
	}
	q := v.Queue()
	var w *record.Write
	if c.wait {
		w = c.inLine(v, q)
	} else if c.untilExpired(v) <= 0 {
		w = q.Take(c.hold, 0, c.now().Stamp)
	}
	switch {
	case w != nil && (!c.wait || c.turn <= 0), v.source == remembered:
		return w, nil
	case v.Free():
		c.held = heldBy(c.key, q.Waiters[0].Name(), c.turn) // It is being left to the first in line.
	default:
		c.held = c.heldError(v)
	}
	c.line.blocker.Store(c.held)
	if w != nil {
		return w, nil
	}
	c.fault = nil
	return nil, c.held
}

// obstacle returns what last kept the contender out, if anything has.
func (c *contender) obstacle() error {
	switch {
	case c.held == nil:
		return c.fault
	case c.fault == nil:
		return c.held
	}
	return fmt.Errorf("%w, and then: %w", c.held, c.fault)
}

// withdraw takes back whatever a failed attempt may have written. It is a courtesy: nothing renews it.
func (c *contender) withdraw(ctx context.Context, v view) {
	switch {
	case c.holds(v):
	case c.unsure:
		v.source = unread
	case c.place.Ticket == 0:
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawTime)
	defer cancel()
	x := c.target.exchange(withdrawTime)
	v, err := x.run(ctx, v.asHint(), func(v view) (*record.Write, error) {
		if c.holds(v) {
			return v.Release(c.now().Stamp), nil
		}
		if q := v.Queue(); q.Has(c.hold.Holder) && q.Open() {
			return q.Leave(c.hold.Holder), nil
		}
		return nil, nil
	})
	if err == nil && v.source == written {
		err = x.tidy(ctx, v)
	}
	if err != nil {
		c.log(ctx).V(1).Info("A failed Acquire may have left a record to expire", "error", err.Error())
	}
}
