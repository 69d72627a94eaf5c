package acquire

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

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
	if t := r.joinBatch(ctx); t != nil {
		return t, txn.View{}, nil
	}
	p := newPlace(ctx, r, false).prepare()
	if r.Limit != record.Exclusive && !inTurn {
		done, err := p.awaitOtherTries(ctx)
		if err != nil {
			return nil, txn.View{}, err
		}
		defer done()
	}
	if !p.mayTry(inTurn) {
		return nil, txn.View{}, r.Refusal()
	}
	t, seen, err := p.try(ctx, nil, func(lease record.Reading) (queue.Step, error) {
		return queue.Try(lease, *p.hold, inTurn)
	})
	if err != nil {
		p.leave(seen)
	} else if r.Limit != record.Exclusive {
		tried := &txn.Result{View: t.Last().Hint()}
		p.with(func(l *line) { l.tried = tried })
	}
	return t, seen, err
}

// awaitOtherTries returns once p is the Client's only share that tries for the key. That wait counts towards the
// time limit of a call that does not wait.
func (p *Place) awaitOtherTries(ctx context.Context) (done func(), _ error) {
	var trying *semaphore.Weighted
	p.with(func(l *line) {
		if l.trying == nil {
			l.trying = semaphore.NewWeighted(1)
		}
		l.tries++
		trying = l.trying
	})
	leave := func() { p.with(func(l *line) { l.tries-- }) }
	limited, cancel := context.WithTimeout(ctx, txn.TimeoutWithin(p.hold.Validity()))
	defer cancel()
	began := time.Now()
	if trying.Acquire(limited, 1) != nil {
		leave()
		return nil, txn.Interrupted(limited, errors.New("the server has not answered this Client's earlier tries"))
	}
	p.delay = time.Since(began)
	return func() {
		trying.Release(1)
		leave()
	}, nil
}

// mayTry reports whether the Client's own line lets p go to the server now.
func (p *Place) mayTry(inTurn bool) (may bool) {
	p.with(func(l *line) {
		switch {
		case !l.admits(p.hold.Limit, nil):
		case p.hold.Limit != record.Exclusive && !inTurn:
			// It does not need the front: the Lease's queue says whether it may go ahead of the waiters.
			may = l.front == nil || l.front.hold.Limit != record.Exclusive
			p.inherited = l.tried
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
	p := newPlace(ctx, r, true).prepare()
	t, _, _ := p.try(ctx, nil, func(lease record.Reading) (queue.Step, error) {
		own, ok := lease.Find(claim)
		if !ok {
			return queue.Step{}, errs.ErrNotHeld
		}
		return queue.TakeTurn(lease.Ending(own), *p.hold)
	})
	return t
}
