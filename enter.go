package leaselock

import (
	"context"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// manner is how a call asks for a new hold.
type manner struct {
	wait   bool
	inTurn bool  // it does not wait, but overtakes nobody
	turns  turns // what a Waitlist has kept for it
}

// acquire returns the caller's hold, counted up, or else a new one.
func (l *Lock) acquire(ctx context.Context, m manner) (*hold, error) {
	if l.settings.acquireTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.settings.acquireTimeout)
		defer cancel()
	}
	h, opened, err := l.enter(ctx, m)
	l.observer().Asked(record.Lock, outcome(ctx, opened, err))
	return h, err
}

func (l *Lock) enter(ctx context.Context, m manner) (h *hold, opened bool, err error) {
	if h = l.carried(ctx); h != nil {
		if entered, err := h.reenter(ctx, l.settings.limit); entered || err != nil {
			return h, false, err
		}
	}
	if !l.settings.sharedCount {
		defer l.observer().Waiting()()
		h, err = l.open(ctx, m)
		return h, true, err
	}
	for {
		if h, opened, err = l.sharedHold(ctx, m); opened || err != nil {
			return h, opened, err
		}
		if entered, err := h.reenter(ctx, l.settings.limit); entered || err != nil {
			return h, false, err
		}
	}
}

// sharedHold returns the Lock's current hold, or opens one. Goroutines that arrive while one is being opened
// wait for that one.
func (l *Lock) sharedHold(ctx context.Context, m manner) (h *hold, opened bool, err error) {
	if h = l.shared.Load(); h.Depth() > 0 {
		return h, false, nil
	}
	defer l.observer().Waiting()()
	opening := ctx.Err() == nil && (l.opening.TryAcquire(1) || m.wait && l.opening.Acquire(ctx, 1) == nil)
	if opening {
		defer l.opening.Release(1)
	}
	if h = l.shared.Load(); h.Depth() > 0 {
		return h, false, nil
	}
	if !opening {
		blocker := record.Blocker{Name: l.settings.identity}
		if p := l.opener.Load(); p != nil {
			blocker = p.Blocker()
		}
		if err = refusal(l.key, blocker); ctx.Err() != nil {
			err = txn.Interrupted(ctx, err)
		}
		return nil, false, err
	}
	if h, err = l.open(ctx, m); err == nil {
		l.shared.Store(h)
	}
	return h, true, err
}

// open gets a new hold.
func (l *Lock) open(ctx context.Context, m manner) (h *hold, err error) {
	var (
		place *acquire.Place
		grant acquire.Grant
	)
	switch kept := m.turns.take(l.id()); {
	case kept != nil:
		place, grant, err = kept.replace(ctx, l.request(ctx))
	case m.wait:
		place, grant, err = l.wait(ctx, func(p *acquire.Place) { l.opener.Store(p) })
		l.opener.Store(nil)
	default:
		place, grant, err = l.client.lines.Try(ctx, l.request(ctx), m.inTurn)
	}
	if err != nil {
		return nil, err
	}
	l.observer().TookOver(ctx, grant.Record, l.settings.identity, grant.Displaced)
	return l.startHold(ctx, place, grant), nil
}

// wait waits for a grant, and has a long wait logged.
func (l *Lock) wait(ctx context.Context, onArrival func(*acquire.Place)) (*acquire.Place, acquire.Grant, error) {
	stopLogging := func() {}
	defer func() { stopLogging() }()
	return l.client.lines.Acquire(ctx, l.request(ctx), func(p *acquire.Place) {
		onArrival(p)
		stopLogging = l.logLongWait(ctx, p)
	})
}

func (l *Lock) logLongWait(ctx context.Context, p *acquire.Place) (stop func()) {
	return l.observer().LongWait(ctx, l.settings.ttl, func() observe.Wait {
		blocker := p.Blocker()
		return observe.Wait{Blocker: blocker, SameClient: p.Inside(blocker.Holder), Holding: heldKeys(ctx)}
	})
}

// request describes one new acquisition to the engine.
func (l *Lock) request(ctx context.Context) acquire.Request {
	s, nonce := *l.settings, chance.From(ctx).Nonce()
	return acquire.Request{
		Lease: l.client.lease(l.key, s),
		Hold: record.Hold{
			Kind: record.Lock, Holder: record.LockHolder(s.identity, nonce), Nonce: nonce,
			TTL: s.ttl, Limit: s.limit, Reason: s.reason, Meta: s.meta,
		},
		DeleteOnRelease: s.deleteOnRelease,
		Refuse:          func(b record.Blocker) error { return refusal(l.key, b) },
		OnUnreachable:   l.observer().Unreachable(ctx),
	}
}

func (l *Lock) observer() observe.Observer { return l.client.observer(l.key, *l.settings) }
