package acquire

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	// lingerTime is how long a write in flight is heard out after the caller has given up. Its reply
	// tells whether there is anything to take back.
	lingerTime = 200 * time.Millisecond
	// withdrawTime is how long the caller waits for that to be taken back.
	withdrawTime = 500 * time.Millisecond
	// slowWithdrawTime is how long it goes on without the caller. What is left after that expires by itself.
	slowWithdrawTime = 5 * time.Second
)

// errKeptOut is a decision's answer when the caller must wait.
var errKeptOut = errors.New("kept out")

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
	c := &contender{place: p, req: p.req, hold: p.hold, chance: chance.From(ctx), view: p.req.Lease.Recall()}
	c.waiter = queue.Waiter{
		Hold: p.hold, Arrived: time.Now(), Patience: record.Forever, Slot: int(p.req.Lines.slot.Load()) - 1,
	}
	if deadline, ok := ctx.Deadline(); ok {
		c.waiter.Patience = time.Until(deadline) / 2
	}
	if res := p.inherited; res != nil && (res.Source != txn.Unread || res.Unsure) {
		c.view, c.unsure = res.View, res.Unsure
	}
	return c
}

func (c *contender) refusal() error { return c.req.Refuse(c.req.Lease.Key, *c.blocker) }

// try asks once, and is refused if decide says to wait.
func (c *contender) try(ctx context.Context, decide rule) (Grant, error) {
	policy := txn.Brief()
	policy.Timeout = txn.TimeoutWithin(c.hold.Validity())
	err := c.run(ctx, policy, func(v txn.View, _ txn.Facts) (queue.Step, error) { return decide(v.Reading) })
	if errors.Is(err, errKeptOut) {
		err = c.refusal()
	}
	return c.finish(ctx, policy, err)
}

// wait goes on until it has a Grant, meets an error that will last, or ctx ends.
func (c *contender) wait(ctx context.Context) (Grant, error) {
	policy := txn.Policy{Timeout: txn.TimeoutWithin(c.hold.Validity()), Stagger: true}
	if c.view.Source == txn.Written && c.view.Grants(c.hold) {
		return c.finish(ctx, policy, nil) // The goroutine before it has handed over.
	}
	news := listener{lease: c.req.Lease, chance: c.chance}
	defer news.stop()
	unreachable := c.req.Observer.Unreachable(ctx)
	for ctx.Err() == nil {
		if validFrom, ok := c.waiter.Handed(c.req.Lease.AtPresent(c.view).Reading); ok && !c.unsure {
			c.view.Sent = validFrom
			return c.finish(ctx, policy, nil)
		}
		err := c.run(ctx, policy, c.decideInLine)
		switch _, holds := c.view.Find(c.hold); {
		case err == nil && c.step.Action == queue.Take:
			return c.finish(ctx, policy, nil)
		case err == nil && c.step.Action == queue.Join:
			c.waiter = c.waiter.Joined(c.view.Record, c.view.Sent)
			c.req.Lines.slot.Store(int32(c.waiter.Slot) + 1) //nolint:gosec // A slot is under 32.
		case errors.Is(err, errKeptOut) && holds && !c.view.Terminating: // A read has shown a hand-over.
		case errors.Is(err, errKeptOut):
			if c.view, err = news.await(ctx, c.view, c.waiter, c.step); err != nil {
				return Grant{}, err
			}
		case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		case txn.Transient(err):
			unreachable(err)
			txn.Sleep(ctx, c.chance.Jitter(min(policy.Timeout/4, time.Second)))
			c.view = c.view.Stale()
		default:
			return Grant{}, err
		}
	}
	return c.finish(ctx, policy, ctx.Err())
}

func (c *contender) decideInLine(v txn.View, facts txn.Facts) (step queue.Step, err error) {
	c.waiter, step, err = c.waiter.Next(v.Reading, queue.Load{Races: facts.Races, ReadTook: facts.ReadTook}, c.chance.Int())
	return step, err
}

// run is one txn.Run. It returns errKeptOut if decide says to wait.
func (c *contender) run(ctx context.Context, policy txn.Policy, decide func(txn.View, txn.Facts) (queue.Step, error)) error {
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

// finish turns the end of an attempt into its result.
func (c *contender) finish(ctx context.Context, policy txn.Policy, err error) (Grant, error) {
	validity := c.hold.Validity()
	if err == nil && ctx.Err() == nil && time.Since(c.view.Sent) >= validity/2 {
		// A slow reply has used up much of the hold's time. Renew before the caller enters.
		c.waiter, c.unsure = queue.Waiter{Hold: c.hold}, true
		err = c.run(ctx, policy, func(txn.View, txn.Facts) (queue.Step, error) { return queue.Step{}, errTooSlow })
		if errors.Is(err, errTooSlow) || err == nil && time.Since(c.view.Sent) >= validity {
			err = fmt.Errorf("%w than a TTL of %v allows: raise it", errTooSlow, c.hold.TTL)
		}
	}
	if ctx.Err() != nil && (err == nil || errors.Is(err, ctx.Err())) {
		err = txn.Interrupted(ctx, c.obstacle())
	}
	if err != nil {
		return Grant{}, err
	}
	return Grant{View: c.view, Displaced: c.displaced}, nil
}

var errTooSlow = errors.New("the server takes longer to answer")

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

// withdraw takes back whatever a failed attempt may have written, and passes on a Lease that it was handed.
// It is a courtesy: nothing renews what is left.
func (c *contender) withdraw(ctx context.Context) {
	hold, lease, from := c.hold, c.req.Lease, c.view.Hint()
	switch _, holds := from.Find(hold); {
	case holds:
	case c.unsure:
		from = from.Stale()
	case !c.waiter.MayBeQueued():
		return
	}
	limit := slowWithdrawTime
	if from.UID == "" {
		limit = withdrawTime // On a fake, a goroutine that is left would fail the caller's synctest bubble.
	}
	_ = c.req.Lines.Background(withdrawTime, func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
		defer cancel()
		res, err := lease.Run(ctx, txn.Policy{Timeout: limit}, from, func(v txn.View, _ txn.Facts) (*record.Write, error) {
			if own, holds := v.Find(hold); holds {
				return queue.Release(v.Reading, own, nil), nil
			}
			q := v.Queue()
			if _, queued := q.Find(hold.Holder); queued && q.Open() {
				return q.Leave(hold.Holder), nil
			}
			return nil, nil
		})
		if err != nil || c.unsure {
			lease.Memory.Orphan(hold.Holder)
		}
		if err == nil && res.Source == txn.Written && c.req.DeleteOnRelease {
			_ = lease.DeleteIfUnused(ctx, res.View) // Prune can do it later.
		}
		return err
	})
}
