package acquire

import (
	"context"
	"errors"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// Try gets a Tenure if it can without waiting. The caller must Exit that. With inTurn it overtakes nobody, in
// this process or any other. If the server refuses it, Try also returns the Lease as it was then.
func (r *Request) Try(ctx context.Context, inTurn bool) (*Tenure, txn.View, error) {
	if ctx.Err() != nil {
		return nil, txn.View{}, txn.Interrupted(ctx, nil)
	}
	p := newPlace(ctx, r, false)
	if !p.mayTry(inTurn) {
		return nil, txn.View{}, r.Refusal()
	}
	t, seen, err := p.try(ctx, nil, func(lease record.Reading) (queue.Step, error) {
		return queue.Try(lease, p.hold, inTurn)
	})
	if err != nil {
		p.leave(seen)
	}
	return t, seen, err
}

// mayTry reports whether the Client's own line lets p go to the server now.
func (p *Place) mayTry(inTurn bool) (may bool) {
	p.with(func(l *line) {
		switch {
		case !l.admits(p.hold.Limit, nil):
		case p.hold.Limit != record.Exclusive && !inTurn:
			// Shares need not take turns at the front: the server sorts out who gets the permits.
			may = l.front == nil || l.front.hold.Limit != record.Exclusive
		case !l.hasWaiters():
			may, l.front = true, p
		}
	})
	return may
}

// A rule decides for a caller that does not wait.
type rule func(record.Reading) (queue.Step, error)

// try asks the server once. The Tenure that it gets takes the place of replaced, unless that is nil.
func (p *Place) try(ctx context.Context, replaced *Tenure, decide rule) (*Tenure, txn.View, error) {
	c := newContender(ctx, p)
	g, err := c.try(ctx, decide)
	if err == nil {
		if t := p.settle(ctx, g, replaced); t != nil {
			return t, txn.View{}, nil
		}
		err = p.req.Refusal()
		c.view = c.view.Hint()
	}
	c.withdraw(ctx)
	if !errors.Is(err, errs.ErrHeld) || c.unsure {
		return nil, txn.View{}, err
	}
	return nil, c.view, err
}

// Succeed gets a turn in one write, in the place of a Claim that the caller would otherwise end. It returns
// nil if it cannot.
func (r *Request) Succeed(ctx context.Context, claim record.Hold) *Tenure {
	p := newPlace(ctx, r, true)
	t, _, _ := p.try(ctx, nil, func(lease record.Reading) (queue.Step, error) {
		own, ok := lease.Find(claim)
		if !ok {
			return queue.Step{}, errs.ErrNotHeld
		}
		return queue.TakeTurn(lease.Ending(own), p.hold)
	})
	return t
}
