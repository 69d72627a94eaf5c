package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"

	"github.com/leaselock/leaselock/internal/record"
)

// maxMargin is the most notice that a holder gets before its Lease can expire.
const maxMargin = 5 * time.Second

var (
	errTaken      = errors.New("the Lease was deleted, released or taken by someone else")
	errNotRenewed = errors.New("it was not renewed in time")
)

// validity is how long a hold counts as good after a successful write was sent. The server cannot have
// stored that write any earlier, so no contender's count of the TTL can have started earlier either.
func (t *target) validity() time.Duration { return t.ttl - min(t.ttl/3, maxMargin) }

// upkeepTimeout limits one request of a holder, so that one that hangs leaves time for another.
func (t *target) upkeepTimeout() time.Duration {
	return clamp(t.validity()/3, time.Second, requestTimeout)
}

// lockHold describes a Lock's hold under the given holderIdentity.
func (t *target) lockHold(holder string) record.Hold {
	return record.Hold{Kind: record.Lock, Holder: holder, TTL: t.ttl, Meta: t.meta}
}

// scheduleLocked sets the timers from the last successful write. No goroutine runs between them.
func (h *hold) scheduleLocked() {
	left, _ := h.leftLocked()
	h.deadline = reset(h.deadline, left, func() { _, _ = h.state() })
	if !h.noKeepAlive {
		// The jitter spreads out the renewals of holds that began together.
		h.renewal = reset(h.renewal, jitter(h.validity()/3)-time.Since(h.last.sent), h.keepAlive)
	}
}

func reset(timer *time.Timer, d time.Duration, f func()) *time.Timer {
	if timer == nil {
		return time.AfterFunc(d, f)
	}
	timer.Reset(d)
	return timer
}

// leftLocked returns how long the hold has left, and why it will end then.
func (h *hold) leftLocked() (time.Duration, error) {
	left := h.validity() - time.Since(h.last.sent)
	if allowed := h.maxHold - time.Since(h.grant.since); h.maxHold > 0 && allowed <= left {
		return allowed, ErrOverdue
	}
	return left, errNotRenewed
}

// state returns the reply to the last successful write, and an error unless the hold is still good.
func (h *hold) state() (view, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.last, h.checkLocked()
}

// checkLocked looks at the clock rather than trust the timer, which after a freeze may not have run yet.
func (h *hold) checkLocked() error {
	if h.lost != nil {
		return h.lost
	}
	if h.count == 0 {
		return errNoHold
	}
	if left, why := h.leftLocked(); left <= 0 {
		if h.trouble != nil {
			why = fmt.Errorf("%w: %w", why, h.trouble)
		}
		h.loseLocked(why)
	}
	return h.lost
}

func (h *hold) loseLocked(why error) {
	if h.lost != nil {
		return
	}
	h.lost = fmt.Errorf("%w: %w", ErrLost, why)
	h.client.metrics.lost(why)
	h.endLocked(failureOn("hold", h.key, h.lost))
	h.log(h.alive).Error(h.lost, "Lost a lock", "token", h.grant.Token())
}

// keepAlive is the background renewal. It keeps trying whatever the error, since even a Forbidden may be
// mended before the deadline.
func (h *hold) keepAlive() {
	if err := h.renew(h.alive); err != nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.checkLocked() == nil {
			h.renewal.Reset(jitter(h.upkeepTimeout() / 4))
		}
	}
}

// renew extends the hold with a write that checks ownership.
func (h *hold) renew(ctx context.Context) error {
	// A release cuts short the renewal in flight, which client-go would log as an error.
	ctx, cancel := context.WithCancel(logr.NewContext(ctx, logr.Discard()))
	defer cancel()
	defer context.AfterFunc(h.alive, cancel)()

	select {
	case h.writing <- struct{}{}:
		defer func() { <-h.writing }()
	case <-ctx.Done():
		if _, err := h.state(); err != nil {
			return err
		}
		return interrupted(ctx, nil)
	}
	last, err := h.state()
	if err != nil {
		return err
	}
	x := h.exchange(h.upkeepTimeout())
	x.onFault = h.noteTrouble
	reply, err := x.run(ctx, last.asHint(), func(v view) (*record.Write, error) {
		if v.Holder() != h.grant.Holder() || v.UID != h.grant.UID {
			return nil, errTaken
		}
		return v.Renew(h.lockHold(v.Holder()), h.now().Stamp), nil
	})

	h.mu.Lock()
	defer h.mu.Unlock()
	// The deadline comes first: a reply that arrives after it does not bring the hold back.
	if ended := h.checkLocked(); ended != nil {
		return ended
	}
	switch {
	case err == nil:
		h.last, h.trouble = reply, nil
		h.scheduleLocked()
	case errors.Is(err, errTaken):
		h.loseLocked(err)
		return h.lost
	}
	return err
}

// noteTrouble keeps a failed renewal's error, to explain the loss if that follows.
func (h *hold) noteTrouble(err error) {
	h.client.metrics.renewalFailed()
	h.log(h.alive).V(1).Info("Renewal failed", "error", err.Error())
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trouble = err
}
