package leaselock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/session"
	"github.com/leaselock/leaselock/internal/txn"
)

var errUpgrade = invalid("the context holds this key as a share, so taking it exclusively would wait for itself: " +
	"release the share first, or take the exclusive Lock first")

// A hold is one acquisition of a Lock, from its grant to its last Release. It counts re-entries and ends the
// caller's contexts. Its session keeps it alive, and its place keeps the Client's other goroutines out.
type hold struct {
	session  *session.Session
	place    *acquire.Place
	observer observe.Observer
	contexts links

	renewBelow time.Duration
	abandoned  string // whose expired hold it took over from, if anyone's
	released   func() // tells those who keep track of holds

	lost    context.Context //nolint:containedctx // It ends if the hold is lost, and not when it is released.
	setLost context.CancelCauseFunc

	mu    sync.Mutex
	count int
}

// startHold begins a hold at count 1.
func (l *Lock) startHold(ctx context.Context, place *acquire.Place, grant acquire.Grant) *hold {
	s, client := *l.settings, l.client
	h := &hold{place: place, observer: l.observer(), renewBelow: s.renewBelow, count: 1}
	if len(grant.Displaced) > 0 {
		h.abandoned = grant.Displaced[0].Name()
	}
	h.lost, h.setLost = context.WithCancelCause(context.Background())
	h.session = session.New(ctx, session.Config{
		Lease: client.lease(l.key, s), Hold: place.Hold(),
		KeepAlive: !s.noKeepAlive, MaxHold: s.maxHold, DeleteOnRelease: s.deleteOnRelease,
		OnFault: func(err error) { h.observer.RenewalFailed(ctx, err) },
		OnLost: func(why error) {
			client.health.lost(h, s.ttl)
			h.reportLoss(ctx, why)
		},
	}, grant.View)
	h.session.Start()

	counted, tracked := h.observer.Granted(ctx, h.Token()), func() {}
	if client.tracker != nil {
		tracked = client.tracker.Track(l.key, func() { h.session.Lose(session.ErrTaken); _ = h.err() })
	}
	h.released = func() {
		client.health.released(h)
		counted()
		tracked()
	}
	return h
}

// Token returns the hold's fencing token.
func (h *hold) Token() int64 { return h.session.Token() }

// Depth returns the hold's count. It is zero for a nil hold.
func (h *hold) Depth() int {
	if h == nil {
		return 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.count
}

// err returns nil while the hold is good, ErrLost once it is lost, and else errNoHold after its release.
func (h *hold) err() error { return h.explain(h.session.Err()) }

// explain turns why the session ended into the caller's error. Whoever learns of a loss ends the hold's
// contexts before telling anyone, even if the goroutine that found it has yet to do so.
func (h *hold) explain(ended error) error {
	switch {
	case h.lost.Err() != nil:
	case ended == nil:
		return nil
	case errors.Is(ended, session.ErrStopped):
		return errNoHold
	default:
		h.setLost(fmt.Errorf("%w: %w", ErrLost, ended))
	}
	err := context.Cause(h.lost)
	h.contexts.end(fmt.Errorf("leaselock: hold %v: %w", h.observer.Key, err))
	return err
}

func (h *hold) reportLoss(ctx context.Context, why error) {
	err, reason := h.explain(why), observe.Expired
	if errors.Is(why, ErrOverdue) {
		reason = observe.Overdue
	} else if errors.Is(why, session.ErrTaken) {
		reason = observe.Taken
	}
	grant, own := h.session.Grant()
	h.observer.Lost(ctx, grant, own.Name(), reason, err)
}

func (h *hold) renew(ctx context.Context) error {
	err := h.session.Renew(ctx)
	if ended := h.err(); ended != nil {
		return ended
	}
	return err
}

// reenter renews h and counts up, for a Lock with this limit. If h has been released it does neither, which
// is no error.
func (h *hold) reenter(ctx context.Context, limit int) (entered bool, err error) {
	want := h.place.Hold()
	switch err = h.err(); {
	case err != nil:
	case limit == record.Exclusive && want.Limit != record.Exclusive:
		err = errUpgrade
	case ctx.Err() != nil:
		err = txn.Interrupted(ctx, nil)
	case h.renewBelow == 0 || want.TTL-h.session.SinceRenewal() <= h.renewBelow:
		err = h.renew(ctx)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.count == 0 && !errors.Is(err, ErrLost) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	h.count++
	return true, nil
}

// exit counts down, and at zero ends the hold and takes it off the Lease.
func (h *hold) exit(ctx context.Context) error {
	h.mu.Lock()
	count := h.count
	h.count = max(count-1, 0)
	h.mu.Unlock()
	if count == 0 {
		return errNoHold
	}
	if count > 1 {
		if err := h.err(); errors.Is(err, ErrLost) {
			return err
		}
		return nil
	}

	lost := h.explain(h.session.Stop())
	h.contexts.end(context.Canceled)
	h.released()
	// A hold that ran out of time may still be on the Lease, and freeing it spares others the wait.
	err := h.place.Exit(func(next *record.Hold, crowded bool) (txn.Result, error) {
		return h.session.Release(ctx, next, crowded)
	})
	h.observer.Released(ctx, h.Token())
	switch {
	case lost != nil:
		return lost
	case errors.Is(err, session.ErrTaken):
		h.reportLoss(ctx, err)
		return h.err()
	}
	return err
}
