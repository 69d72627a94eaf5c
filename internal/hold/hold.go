// Package hold is code being inside a lock: the contexts that carry a hold, how they end, and the holds that
// are stuck. The root package counts re-entries.
package hold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/session"
)

// ErrNone is the error for a call that needs a hold, and has none.
var ErrNone = fmt.Errorf("%w: pass the context that Acquire returned, and release once for each Acquire",
	errs.ErrNotHeld)

// Config is what a Lock says about its holds.
type Config struct {
	Limit    int // the Tenure's may be stricter
	MaxHold  time.Duration
	Observer observe.Observer
	Health   *Health
}

// A Hold is one stay of code inside a Tenure, from its Acquire to its last Release.
type Hold struct {
	Config
	tenure    *acquire.Tenure
	stay      *session.Stay
	abandoned string
	contexts  links
	uncount   func()

	lost    context.Context //nolint:containedctx // It ends if the hold is lost, and not when it is released.
	setLost context.CancelCauseFunc

	mu        sync.Mutex
	ended     bool
	tokenRead bool
}

// Begin enters a Tenure that the caller has taken.
func Begin(ctx context.Context, t *acquire.Tenure, cfg Config) *Hold {
	h := &Hold{Config: cfg, tenure: t, abandoned: t.Abandoned(), tokenRead: !t.Batched()}
	h.lost, h.setLost = context.WithCancelCause(context.Background())
	h.stay = t.Enter(session.Occupant{
		MaxHold: cfg.MaxHold,
		OnFault: func(err error) { h.Observer.RenewalFailed(ctx, err) },
		OnLost: func(why error) {
			h.Health.lost(h)
			h.reportLoss(ctx, why)
		},
	})
	_ = h.Err() // The Tenure may have been lost just before.
	h.uncount = h.Observer.Granted(ctx, t.Token())
	return h
}

// Base returns h. Through it, a type that embeds a Hold implements Counted.
func (h *Hold) Base() *Hold { return h }

// Stored returns what the hold's Tenure has on the Lease.
func (h *Hold) Stored() record.Hold { return h.tenure.Hold() }

// Token returns the hold's fencing token. The holds of a batch have one token between them, which belongs to the
// one that reads it. So a hold that has ended without reading it has none.
func (h *Hold) Token() (int64, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended && !h.tokenRead {
		return 0, false
	}
	h.tokenRead = true
	return h.tenure.Token(), true
}

func (h *Hold) hasEnded() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ended
}

// Slot returns the hold's slot, if it is a share.
func (h *Hold) Slot() (int, bool) {
	_, own := h.tenure.Grant()
	return own.Slot, h.Limit != record.Exclusive
}

// TTLLeft returns how long the hold's Lease lasts if it is not renewed.
func (h *Hold) TTLLeft() time.Duration { return h.Stored().TTL - h.tenure.SinceRenewal() }

// Lost returns a context that ends if the hold is lost, with that as its cause.
func (h *Hold) Lost() context.Context { return h.lost }

// Err returns nil while the hold is good, ErrLost once it is lost, and else ErrNone after its end.
func (h *Hold) Err() error { return h.explain(h.stay.Err()) }

// explain turns why the stay ended into the caller's error. Whoever learns of a loss ends the hold's
// contexts before telling anyone, even if the goroutine that found it has yet to do so.
func (h *Hold) explain(ended error) error {
	switch {
	case h.lost.Err() != nil:
	case ended == nil:
		return nil
	case errors.Is(ended, session.ErrStopped):
		return ErrNone
	default:
		h.setLost(fmt.Errorf("%w: %w", errs.ErrLost, ended))
	}
	err := context.Cause(h.lost)
	h.contexts.end(fmt.Errorf("leaselock: hold %v: %w", h.Observer.Key, err))
	return err
}

func (h *Hold) reportLoss(ctx context.Context, why error) {
	err := h.explain(why)
	reason := observe.Expired
	if errors.Is(why, errs.ErrOverdue) {
		reason = observe.Overdue
	} else if errors.Is(why, session.ErrTaken) {
		reason = observe.Taken
	}
	grant, own := h.tenure.Grant()
	h.Observer.Lost(ctx, grant, own.Name(), reason, err)
}

// Renew extends the hold with a write that checks ownership.
func (h *Hold) Renew(ctx context.Context) error {
	if ended := h.Err(); ended != nil {
		return ended
	}
	err := h.tenure.Renew(ctx)
	return cmp.Or(h.Err(), err)
}

// End ends the hold's contexts, and then its Tenure. ran says whether the caller's code has been inside. If so,
// keep is first offered the Tenure, and reports whether it has taken that.
func (h *Hold) End(ctx context.Context, ran bool, keep func(*acquire.Tenure) bool) error {
	h.mu.Lock()
	h.ended = true
	tokenRead := h.tokenRead
	h.mu.Unlock()
	lost := h.explain(h.stay.Leave())
	h.contexts.end(context.Canceled)
	h.Health.released(h)
	h.uncount()
	defer h.Observer.Released(ctx, h.tenure.Token())
	if ran {
		h.tenure.Used(tokenRead)
	}
	if ran && lost == nil && keep(h.tenure) {
		return nil
	}
	// A hold that ran out of time may still be on the Lease, and freeing it spares others the wait.
	err := h.tenure.Exit(ctx)
	switch {
	case lost != nil:
		return lost
	case errors.Is(err, session.ErrTaken):
		h.reportLoss(ctx, err)
		return h.Err()
	}
	return err
}
