package acquire

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	// lingerTime is how long a caller who has given up still waits for the reply to a pending write. That
	// tells whether there is anything to take back.
	lingerTime = 200 * time.Millisecond
)

// errKeptOut is a decision's answer when the caller must wait.
var errKeptOut = errors.New("kept out")

// errGrantEnded means that a grant was gone by the time that its reply had been confirmed.
var errGrantEnded = errors.New("the grant had ended when its reply came: raise the TTL if the server is often so slow")

// A Grant is a hold that the server has given.
type Grant struct {
	txn.View                   // its Sent is where the hold's validity counts from
	Displaced []record.Holding // the expired holds that it took over from
}

// A contender is one attempt to get onto a Lease.
type contender struct {
	place  *Place
	req    *Request
	hold   record.Hold
	chance chance.Source

	waiter    queue.Waiter
	view      txn.View
	step      queue.Step // the last decision
	unsure    bool       // a write may have landed unseen
	displaced []record.Holding

	blocker *record.Blocker // the last refusal
	fault   error           // the last failed request since
}

func newContender(ctx context.Context, p *Place) *contender {
	c := &contender{place: p, req: p.req, hold: *p.hold, chance: chance.From(ctx), view: p.req.Lease.Recall()}
	c.waiter = queue.Waiter{
		Hold: c.hold, Arrived: time.Now(), Patience: record.Forever, Slot: int(p.req.Lines.slot.Load()) - 1,
	}
	if deadline, ok := ctx.Deadline(); ok {
		c.waiter.Patience = time.Until(deadline) / 2
	}
	if res := p.inherited; res != nil && (res.Source != txn.Unread || res.Unsure) {
		c.view, c.unsure = res.View, res.Unsure
		if res.Source == txn.Remembered {
			c.view = p.req.Lease.Newest(res.View)
		}
	}
	return c
}

func (c *contender) refusal() error { return c.req.Refuse(c.req.Lease.Key, *c.blocker) }

// try asks once, and is refused if decide says to wait.
func (c *contender) try(ctx context.Context, decide rule) (Grant, error) {
	policy := txn.Brief()
	policy.Timeout = max(txn.TimeoutWithin(c.hold.Validity())-c.place.delay, time.Second)
	err := c.run(ctx, policy, func(v txn.View, _ txn.Facts) (queue.Step, error) { return decide(v.Reading) })
	if errors.Is(err, errKeptOut) {
		err = c.refusal()
	}
	if err == nil {
		err = c.confirm(ctx, policy)
	}
	return c.finish(ctx, err)
}

// wait goes on until it has a Grant, meets an error that will last, or ctx ends.
func (c *contender) wait(ctx context.Context) (Grant, error) {
	policy := txn.Policy{Timeout: txn.TimeoutWithin(c.hold.Validity()), Stagger: true}
	news := listener{lease: c.req.Lease, chance: c.chance}
	defer news.stop()
	unreachable := c.req.Observer.Unreachable(ctx)
	for ctx.Err() == nil {
		granted, err := c.advance(ctx, policy)
		if granted {
			err = c.confirm(ctx, policy)
		}
		switch _, holds := c.view.Find(c.hold); {
		case err == nil && granted:
			return c.finish(ctx, nil)
		case err == nil, errors.Is(err, errGrantEnded):
		case errors.Is(err, errKeptOut) && holds && !c.view.Terminating: // A read has shown a hand-over.
		case errors.Is(err, errKeptOut):
			c.view, err = news.await(ctx, c.view, c.waiter, c.step)
			if err != nil {
				return Grant{}, err
			}
		case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		case txn.Transient(err):
			unreachable(err)
			txn.Sleep(ctx, c.chance.Jitter(min(policy.Timeout/4, time.Second))+store.RetryAfter(err))
			c.view = c.view.Stale()
		default:
			return Grant{}, err
		}
	}
	return c.finish(ctx, ctx.Err())
}

// advance finds that the Lease has been handed over, or else takes it or joins the queue, if it is time to.
func (c *contender) advance(ctx context.Context, policy txn.Policy) (granted bool, _ error) {
	if c.view.Source == txn.Written && c.step.Action != queue.Join && c.view.Grants(c.hold) {
		return true, nil // The goroutine before it has handed over.
	}
	if validFrom, ok := c.waiter.Handed(c.req.Lease.AtPresent(c.view).Reading); ok && !c.unsure {
		c.view.Sent = validFrom
		return true, nil
	}
	var joinSent time.Time
	err := c.run(ctx, policy, func(v txn.View, facts txn.Facts) (step queue.Step, err error) {
		load := queue.Load{Races: facts.Races, ReadTook: facts.ReadTook}
		c.waiter, step, err = c.waiter.Next(v.Reading, load, c.chance.Int())
		if step.Action == queue.Join {
			joinSent = time.Now()
		}
		return step, err
	})
	if c.unsure && !joinSent.IsZero() {
		c.sweepAfter(ctx, joinSent)
	}
	if err == nil && c.step.Action == queue.Join {
		c.waiter = c.waiter.Joined(c.view.Record, c.view.Sent)
		c.req.Lines.slot.Store(int32(c.waiter.Slot) + 1) //nolint:gosec // A slot is under 32.
	}
	return err == nil && c.step.Action == queue.Take, err
}

// run is one txn.Run. It returns errKeptOut if decide says to wait.
func (c *contender) run(
	ctx context.Context, policy txn.Policy, decide func(txn.View, txn.Facts) (queue.Step, error),
) error {
	policy.Linger, policy.OnFault = lingerTime, func(err error) { c.fault = err }
	res, err := c.req.Lease.Run(ctx, policy, c.view, func(v txn.View, facts txn.Facts) (w *record.Write, err error) {
		if own, holds := v.Find(c.hold); holds && !v.Terminating {
			if _, ok := c.waiter.Handed(v.Reading); ok && !c.unsure && !facts.Unsure {
				return nil, errKeptOut
			}
			// The caller's name on the Lease proves only a past hold, so confirm it.
			c.step = queue.Step{Action: queue.Take}
			return v.Renew(own, c.hold, v.Now)
		}
		if c.step, err = decide(v, facts); err != nil {
			return nil, err
		}
		if blocker := c.step.Blocker; blocker.Left > 0 && v.Source != txn.Remembered {
			c.blocker = &blocker
			c.place.with(func(l *line) { l.blocker = &blocker })
		}
		if c.step.Action != queue.Wait {
			return c.step.Write, nil
		}
		c.fault = nil
		return nil, errKeptOut
	})
	c.view, c.unsure = res.View, c.unsure || res.Unsure
	if len(res.Displaced) > 0 {
		c.displaced = res.Displaced
	}
	return err
}

// confirm renews a grant before the caller enters, if a slow reply has used up much of its time.
func (c *contender) confirm(ctx context.Context, policy txn.Policy) error {
	validity := c.hold.Validity()
	if ctx.Err() != nil || time.Since(c.view.Sent) < validity/2 {
		return nil
	}
	c.unsure = true
	err := c.run(ctx, policy, func(txn.View, txn.Facts) (queue.Step, error) { return queue.Step{}, errGrantEnded })
	if err == nil && time.Since(c.view.Sent) >= validity {
		return fmt.Errorf("the server takes longer to answer than a TTL of %v allows: raise it", c.hold.TTL)
	}
	return err
}

// finish turns the end of an attempt into its result.
func (c *contender) finish(ctx context.Context, err error) (Grant, error) {
	if ctx.Err() != nil && (err == nil || errors.Is(err, ctx.Err())) {
		err = txn.Interrupted(ctx, c.obstacle())
	}
	if err != nil {
		return Grant{}, err
	}
	return Grant{View: c.view, Displaced: c.displaced}, nil
}

// obstacle returns what last kept the contender out, if anything has.
func (c *contender) obstacle() error {
	switch {
	case c.blocker == nil:
		return c.fault
	case c.fault == nil:
		return c.refusal()
	}
	return fmt.Errorf("%w, and then: %w", c.refusal(), c.fault)
}
