package leaselock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

type (
	// holdKey finds a context's hold on one Lease.
	holdKey struct {
		client *Client
		key    types.NamespacedName
	}
	// lastHoldKey finds the hold that a context entered last.
	lastHoldKey struct{}
)

// Token returns the fencing token of the hold that ctx entered last, and false if it entered none. Each
// acquisition of a key has a higher token than all before it, and re-entry keeps the token.
//
// A paused process can act after its hold has ended. To be safe from that, send the token with each read
// and write, and have the resource refuse any token below the highest that it has seen.
func Token(ctx context.Context) (int64, bool) {
	h, ok := ctx.Value(lastHoldKey{}).(*hold)
	if !ok {
		return 0, false
	}
	return h.grant.Token(), true
}

// Depth returns the count of the hold that ctx entered last: how many of its Acquires are not yet released.
// It is zero if ctx entered none.
func Depth(ctx context.Context) int {
	h, _ := ctx.Value(lastHoldKey{}).(*hold)
	return h.depth()
}

// A hold is one acquisition of a Lock, from its grant to its last Release. This file counts it;
// keepalive.go keeps it alive.
type hold struct {
	*target       // the settings of the Lock that took it
	grant   view  // the reply to the write that granted it
	line    *line // at whose front it stands

	alive   context.Context //nolint:containedctx // It is the hold's lifetime, and ends at loss or release.
	kill    context.CancelCauseFunc
	writing chan struct{} // held for each renewal, since each is conditional on the one before

	mu       sync.Mutex // guards all below, and is never held across a request
	count    int
	lost     error  // why, once the hold is lost
	last     view   // the reply to the last successful write
	trouble  error  // why renewals have failed since
	contexts []link // to end with the hold
	renewal  *time.Timer
	deadline *time.Timer
}

type link struct {
	done   <-chan struct{}
	cancel context.CancelCauseFunc
}

func (l link) ended() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

// startHold begins a hold at count 1. The caller is at the front of the key's line, and hands that over.
func startHold(ctx context.Context, t *target, granted view) *hold {
	h := &hold{
		target: t, grant: granted, last: granted, count: 1,
		line: t.client.lines.join(t.key), writing: make(chan struct{}, 1),
	}
	h.alive, h.kill = context.WithCancelCause(context.WithoutCancel(ctx))
	h.line.blocker.Store(heldBy(t.key, t.identity, t.ttl))
	h.client.metrics.granted(h)
	h.log(ctx).V(1).Info("Acquired", "token", granted.Token())
	h.mu.Lock()
	defer h.mu.Unlock()
	h.scheduleLocked()
	return h
}

func (h *hold) depth() int {
	if h == nil {
		return 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.count
}

// attach returns a context that carries h, and ends when ctx or h does.
func (h *hold) attach(ctx context.Context) context.Context {
	ctx = h.link(ctx)
	if ctx.Value(lastHoldKey{}) == h {
		return ctx
	}
	return context.WithValue(context.WithValue(ctx, holdKey{h.client, h.key}, h), lastHoldKey{}, h)
}

// link returns ctx, made to end with h. That ctx carries h does not show that it will, since it may have
// passed through context.WithoutCancel. context.AfterFunc would end it too late, on another goroutine.
func (h *hold) link(ctx context.Context) context.Context {
	done := ctx.Done()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.contexts) > 0 && h.contexts[0].done == done {
		return ctx
	}
	ctx, cancel := context.WithCancelCause(ctx)
	if h.alive.Err() != nil {
		cancel(context.Cause(h.alive))
		return ctx
	}
	if len(h.contexts) == cap(h.contexts) {
		h.contexts = slices.DeleteFunc(h.contexts, link.ended)
	}
	h.contexts = append(h.contexts, link{done: ctx.Done(), cancel: cancel})
	return ctx
}

// reenter renews h and counts up. If h has been released it does neither, which is no error.
func (h *hold) reenter(ctx context.Context) (entered bool, err error) {
	last, err := h.state()
	switch {
	case err != nil:
	case ctx.Err() != nil:
		err = interrupted(ctx, nil)
	case h.renewBelow == 0 || h.ttl-time.Since(last.sent) <= h.renewBelow:
		err = h.renew(ctx)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.count == 0 && h.lost == nil {
		return false, nil
	}
	if err = cmp.Or(h.checkLocked(), err); err != nil {
		return false, err
	}
	h.count++
	return true, nil
}

// exit counts down, and at zero ends the hold and frees the Lease.
func (h *hold) exit(ctx context.Context) error {
	h.mu.Lock()
	if h.count == 0 {
		h.mu.Unlock()
		return errNoHold
	}
	lost := h.checkLocked()
	h.count--
	final := h.count == 0
	if final {
		h.endLocked(context.Canceled)
	}
	h.mu.Unlock()
	if !final {
		return lost
	}

	h.client.metrics.released(h)
	defer h.client.lines.leave(h.key)
	defer h.line.front.Release(1)
	h.writing <- struct{}{} // A renewal in flight has been cancelled: see it out.
	defer func() { <-h.writing }()
	if errors.Is(lost, errTaken) {
		return lost
	}
	// A hold that ran out of time may still be on the Lease, and freeing it spares others the wait.
	err := h.free(context.WithoutCancel(ctx))
	h.log(ctx).V(1).Info("Released", "token", h.grant.Token())
	if lost != nil {
		return lost
	}
	return err
}

// endLocked stops the timers and ends every context of the hold. Only its first call has any effect.
func (h *hold) endLocked(cause error) {
	h.deadline.Stop()
	if h.renewal != nil {
		h.renewal.Stop()
	}
	for _, l := range h.contexts {
		l.cancel(cause)
	}
	h.contexts = nil
	h.kill(cause)
}

// free takes the hold off the Lease.
func (h *hold) free(ctx context.Context) error {
	x := h.exchange(h.upkeepTimeout())
	ctx, cancel := context.WithTimeout(ctx, 3*x.timeout)
	defer cancel()
	last, _ := h.state()
	v, err := x.run(ctx, last.asHint(), func(v view) (*record.Write, error) {
		// A failed test is proof that the hold is off the Lease, whatever a read shows.
		if v.Holder() == h.grant.Holder() && (!x.raced || len(v.Annotations) == 0) {
			return v.Release(h.now().Stamp), nil
		}
		if x.unsure {
			return nil, nil // An earlier attempt landed, and its reply was lost.
		}
		return nil, fmt.Errorf("%w: %w", ErrLost, errTaken)
	})
	if errors.Is(err, ErrLost) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.loseLocked(errTaken)
	}
	if err != nil || h.client.lines.crowded(h.key) {
		return err
	}
	return x.tidy(ctx, v)
}
