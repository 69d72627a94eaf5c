package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-logr/logr"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	minHedge = 300 * time.Millisecond
	maxHedge = 5 * time.Second
)

// hedge returns how long a renewal may go unanswered before another is sent. They come closer together as
// the deadline nears, so that one falls just after the end of any outage that the hold can survive.
func (s *Session) hedge() time.Duration {
	return min(max((s.cfg.Hold.Validity()-s.SinceRenewal())/4, minHedge), maxHedge)
}

// crowded reports a Lease with so many shares that their writes get in each other's way.
func crowded(v txn.View) bool { return len(v.Holdings) > manyShares }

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
	pause := s.hedge() / 2
	_ = s.update(func() error {
		if crowded(s.last) {
			pause = chance.From(s.alive).UpTo(2 * pause)
		}
		if panicked := (*store.Panic)(nil); errors.As(err, &panicked) {
			return err // There is no caller to raise it in yet.
		}
		s.renewal.Reset(pause)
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
	policy := txn.Policy{
		Timeout: min(max(s.cfg.Hold.Validity(), time.Second), txn.RequestTimeout),
		Hedge:   s.hedge,
		OnFault: s.noteFault,
	}
	if crowded(last) {
		// A slow renewal is then in the way of the others, and a second would be too. Give it up, and come back.
		policy.Timeout, policy.Hedge = min(max(s.cfg.Hold.Validity()/10, time.Second), txn.RequestTimeout), nil
	}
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
	_ = s.update(func() error { s.lastRenewErr = err; return nil })
	s.cfg.OnFault(err)
}
