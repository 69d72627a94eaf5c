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
		s.renewal.Reset(s.hedge(time.Since(s.last.Sent)) / 2)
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
	if err := s.Err(); err != nil {
		return err
	}
	policy := txn.Policy{
		Timeout: txn.TimeoutWithin(s.cfg.Hold.Validity()), Urgent: true, OnFault: s.noteFault,
		Hedge: func() time.Duration { return s.hedge(s.SinceRenewal()) },
	}
	res, err := s.cfg.Lease.Run(ctx, policy, s.Last().Hint(), s.decideRenewal)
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
