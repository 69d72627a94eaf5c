package acquire

import (
	"container/list"
	"context"
	"time"

	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// A Place is one caller's place in its Client's line, from its arrival until it has a Tenure or leaves.
type Place struct {
	req     *Request
	forTurn bool // the caller is not there, and will come once the Lease is kept for it
	arrival Arrival
	caller  context.Context //nolint:containedctx // It ends when the caller gives up.
	delay   time.Duration   // how long a try has waited for the Client's other tries

	// Lines.mu guards these.
	hold      *record.Hold // what it asks the server for; nil until it goes there
	wake      func()       // called under the mutex when it comes to the front, and must not block
	queued    *list.Element
	cancelled bool
	given     *Tenure     // a batch that has been passed to it
	cautious  bool        // it waits for the Client's own shares, which the server no longer counts
	inherited *txn.Result // how the request before its own ended; a release may have handed it the Lease
}

func newPlace(ctx context.Context, req *Request, forTurn bool) *Place {
	return &Place{req: req, forTurn: forTurn, arrival: Arrive(), caller: ctx}
}

// prepare gives p a hold to ask for, under a holder that has never been used.
func (p *Place) prepare() *Place {
	hold := p.terms().newHold(p.caller)
	p.hold = &hold
	return p
}

func (p *Place) terms() Terms {
	if p.forTurn {
		return p.req.forTurn()
	}
	return p.req.Terms
}

func (p *Place) with(change func(*line)) { p.req.Lines.with(p.req.Lease.Key, change) }

// Acquire waits until it has a Tenure, which the caller must Exit. holding gives the keys that the caller holds
// already, for the log of a long wait.
func (r *Request) Acquire(ctx context.Context, holding func(context.Context) []string) (*Tenure, error) {
	if ctx.Err() != nil {
		return nil, txn.Interrupted(ctx, nil)
	}
	p := newPlace(ctx, r, false)
	atFront := make(chan struct{}, 1)
	p.wake = func() { atFront <- struct{}{} }
	p.with(func(l *line) { l.insert(p) })
	defer p.logLongWait(ctx, holding)()
	if err := p.awaitFront(ctx, atFront); err != nil {
		return nil, err
	}
	return p.contend(ctx)
}

// Enqueue takes a Place for a caller who does not stay. The Place has a goroutine only once it is at the front.
// Unless Cancel succeeds, done is called from there, with an error or with a turn: a Tenure that nobody is inside.
//
// seen is the Lease as the caller has just read it, if it has.
func (r *Request) Enqueue(ctx context.Context, arrival Arrival, seen txn.View, done func(*Tenure, error)) *Place {
	p := newPlace(ctx, r, true)
	p.arrival = arrival
	p.wake = func() {
		go func() {
			stopLogging := p.logLongWait(ctx, func(context.Context) []string { return []string{} })
			t, err := p.contend(ctx)
			stopLogging()
			done(t, err)
		}()
	}
	p.with(func(l *line) {
		if !l.hasWaiters() && len(l.inside) == 0 {
			p.inherited = &txn.Result{View: seen}
		}
		l.insert(p)
	})
	return p
}

// Cancel leaves the line, unless p has come to the front already. Then it reports false, and p leaves once its
// context has ended. It may be called more than once.
func (p *Place) Cancel() (cancelled bool) {
	p.with(func(l *line) {
		if p.queued != nil && !p.cautious {
			l.remove(p)
			p.cancelled = true
		}
		cancelled = p.cancelled
	})
	return cancelled
}

func (p *Place) logLongWait(ctx context.Context, holding func(context.Context) []string) (stop func()) {
	lines, key := p.req.Lines, p.req.Lease.Key
	return p.req.Observer.LongWait(ctx, p.terms().TTL, func() observe.Wait {
		blocker, _ := lines.Blocker(key)
		return observe.Wait{Blocker: blocker, SameClient: lines.uses(key, blocker.Holder), Holding: holding(ctx)}
	})
}

// awaitFront returns an error only once p has left the line, or has been left to a goroutine that will.
func (p *Place) awaitFront(ctx context.Context, atFront <-chan struct{}) error {
	select {
	case <-atFront:
		return nil
	case <-ctx.Done():
	}
	err := txn.Interrupted(ctx, p.req.Refusal())
	p.with(func(*line) { p.cautious = false })
	if p.Cancel() {
		return err
	}
	// It may be getting the Lease this moment, and must then pass that on.
	p.req.Lines.Background(lingerTime+withdrawTime, func() error {
		<-atFront
		_, _ = p.contend(ctx)
		return nil
	})
	return err
}

// contend gets the Lease for a Place that has been woken. If it fails, the Place has left the line.
func (p *Place) contend(ctx context.Context) (*Tenure, error) {
	for {
		t, err := p.attempt(ctx)
		if t != nil || err != nil {
			return t, err
		}
		atFront := make(chan struct{}, 1)
		p.with(func(l *line) {
			p.wake = func() { atFront <- struct{}{} }
			p.cautious, p.inherited, p.given = true, nil, nil
			if l.front == p {
				l.front = nil
			}
			p.queued = l.waiting.PushFront(p)
		})
		if err := p.awaitFront(ctx, atFront); err != nil {
			return nil, err
		}
	}
}

// attempt returns neither a Tenure nor an error if p must wait in line again. Then the batch that it was given
// has been lost, or the server has let it in beside a share of this Client that is lost, but not yet released.
func (p *Place) attempt(ctx context.Context) (*Tenure, error) {
	switch t := p.given; {
	case t == nil:
	case p.forTurn, ctx.Err() == nil && t.Err() == nil:
		return t, nil
	default:
		t.Keep()
		t.PassOn(ctx)
		return nil, nil
	}
	c := newContender(ctx, p)
	g, err := c.wait(ctx)
	if err == nil {
		if t := p.settle(ctx, g, nil); t != nil {
			return t, nil
		}
	}
	c.withdraw(ctx)
	if err != nil {
		p.leave(txn.View{})
	}
	return nil, err
}

// leave gives up the front. The next in line starts from seen, the Lease as p has just read it.
func (p *Place) leave(seen txn.View) {
	p.with(func(l *line) {
		if l.front != p {
			return
		}
		l.front = nil
		if next := l.first(); next != nil && len(l.inside) == 0 {
			next.inherited = &txn.Result{View: seen}
		}
	})
}
