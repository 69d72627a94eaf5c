package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

// quiet keeps client-go from logging an error for each request that is cut short, as a renewal is by a release,
// and a slow request by the one that overtakes it.
func quiet(ctx context.Context) context.Context { return logr.NewContext(ctx, logr.Discard()) }

// keepAlive is the background renewal. It keeps trying whatever the error, since even a Forbidden may be
// mended before the deadline.
func (s *Session) keepAlive() {
	err := s.Renew(s.alive)
	if err == nil {
		return
	}
	_ = s.update(func() error {
		if panicked := (*store.Panic)(nil); errors.As(err, &panicked) {
			return err // There is no caller to raise it in yet.
		}
		s.renewal.Reset(s.paceAt(s.last).untilRetry(time.Since(s.last.Sent)))
		return nil
	})
}

// Renew extends the hold with a write that checks ownership. If the Session has ended, it returns Err.
func (s *Session) Renew(ctx context.Context) error {
	ctx, cancel := context.WithCancel(quiet(ctx))
	defer cancel()
	defer context.AfterFunc(s.alive, cancel)()

	select {
	case s.renewing <- struct{}{}:
		defer func() { <-s.renewing }()
	case <-ctx.Done():
		if err := s.Err(); err != nil {
			return err
		}
		return txn.Interrupted(ctx, nil)
	}
	var last txn.View
	if err := s.update(func() error { last = s.last; return nil }); err != nil {
		return err
	}
	policy := s.paceAt(last).renewalPolicy(s.SinceRenewal)
	policy.OnFault = s.noteFault
	res, err := s.cfg.Lease.Run(ctx, policy, last.Hint(), s.decideRenewal)
	if ended := s.update(func() error {
		if errors.Is(err, ErrTaken) || errors.Is(err, txn.ErrAltered) {
			return err // What was stored instead may expire at any moment.
		}
		if err == nil {
			s.last, s.lastRenewErr = res.View, nil
			s.scheduleLocked()
		}
		return nil
	}); ended != nil {
		return ended
	}
	return err
}

func (s *Session) decideRenewal(v txn.View, _ txn.Facts) (*record.Write, error) {
	own, held := v.Still(s.grant, s.holding)
	switch {
	case !held:
		return nil, ErrTaken
	case v.Terminating:
		return nil, fmt.Errorf("%w: it only waits for its finalizers", ErrTaken)
	}
	return v.Renew(own, s.cfg.Hold, v.Now)
}

// noteFault keeps a failed renewal's error, to explain the loss if that follows.
func (s *Session) noteFault(err error) {
	s.mu.Lock()
	s.lastRenewErr = err
	occupant := s.occupantLocked()
	s.mu.Unlock()
	occupant.OnFault(err)
}
