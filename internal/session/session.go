// Package session keeps one grant of a Lock alive: it renews it, knows its deadline, says when it is lost,
// and releases it. Code enters and leaves a Session without a request.
package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// Why a Session ends, besides errs.ErrOverdue.
var (
	ErrTaken      = errors.New("the Lease was deleted, released or taken by someone else")
	ErrNotRenewed = errors.New("it was not renewed in time")
	ErrStopped    = errors.New("the session has been stopped")
)

// Config is all that a Session needs.
type Config struct {
	Lease           txn.Lease
	Hold            record.Hold
	KeepAlive       bool
	DeleteOnRelease bool
}

// A Session is one grant. No goroutine runs for it between its timers.
type Session struct {
	cfg     Config
	grant   record.Record  // where it was first seen
	holding record.Holding // as it was then

	alive    context.Context //nolint:containedctx // It is the Session's lifetime, and ends its renewals.
	end      context.CancelFunc
	renewing chan struct{} // held for each renewal, since each is conditional on the one before

	mu                sync.Mutex // guards all below
	ended             error      // ErrStopped, or why it was lost
	last              txn.View   // its Sent is where the validity counts from
	lastRenewErr      error
	stay              *Stay // nil while nobody is inside
	renewal, deadline *time.Timer
}

// New returns the Session of a grant whose validity counts from grant.Sent. It does nothing until Start.
func New(ctx context.Context, cfg Config, grant txn.View) *Session {
	s := &Session{cfg: cfg, grant: grant.Record, last: grant, renewing: make(chan struct{}, 1)}
	s.holding, _ = grant.Find(cfg.Hold)
	s.alive, s.end = context.WithCancel(context.WithoutCancel(ctx))
	return s
}

// Start sets the timers for renewal and loss.
func (s *Session) Start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended == nil {
		s.scheduleLocked()
	}
}

// Context returns a context that has the values of the one that the Session began with.
func (s *Session) Context() context.Context { return s.alive }

// Token returns the grant's fencing token.
func (s *Session) Token() int64 { return s.grant.Token() }

// Grant returns the Lease as the grant left it, and the holding that it gave.
func (s *Session) Grant() (record.Record, record.Holding) { return s.grant, s.holding }

// SinceRenewal returns how much of the TTL has been used.
func (s *Session) SinceRenewal() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.last.Sent)
}

// Err returns nil while the hold is good, and then ErrStopped or why it was lost. It looks at the clock
// rather than trust the timer, which after a freeze may not have run yet.
func (s *Session) Err() error { return s.update(func() error { return nil }) }

// Lose ends a hold that is still good as lost.
func (s *Session) Lose(why error) { _ = s.update(func() error { return why }) }

// Stop ends renewal, unless the Session has been lost already.
func (s *Session) Stop() { s.Lose(ErrStopped) }

// Last returns the reply to the last write.
func (s *Session) Last() txn.View {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.last
}

// update runs change under the mutex, if the hold is still good. An error from change ends the Session.
// The deadline comes first: a reply that arrives after it does not bring the hold back.
func (s *Session) update(change func() error) error {
	s.mu.Lock()
	if ended := s.ended; ended != nil {
		s.mu.Unlock()
		return ended
	}
	left, why := s.leftLocked()
	if left > 0 {
		why = change()
	} else if s.lastRenewErr != nil {
		why = fmt.Errorf("%w: %w", why, s.lastRenewErr)
	}
	s.ended = why
	occupant := s.occupantLocked()
	if why != nil {
		for _, timer := range []*time.Timer{s.deadline, s.renewal} {
			if timer != nil {
				timer.Stop()
			}
		}
	}
	s.mu.Unlock()
	if why != nil {
		s.end()
		if !errors.Is(why, ErrStopped) {
			occupant.OnLost(why)
		}
	}
	return why
}

// leftLocked returns how long the hold has left, and why it will end then.
func (s *Session) leftLocked() (time.Duration, error) {
	left := s.cfg.Hold.Validity() - time.Since(s.last.Sent)
	if s.stay != nil && s.stay.occupant.MaxHold > 0 {
		if allowed := s.stay.occupant.MaxHold - time.Since(s.stay.began); allowed <= left {
			return allowed, errs.ErrOverdue
		}
	}
	return left, ErrNotRenewed
}

func (s *Session) scheduleDeadlineLocked() {
	left, _ := s.leftLocked()
	s.deadline = reset(s.deadline, left, func() { _ = s.Err() })
}

func (s *Session) scheduleLocked() {
	s.scheduleDeadlineLocked()
	if s.cfg.KeepAlive {
		s.renewal = reset(s.renewal, s.untilRenewal()-time.Since(s.last.Sent), s.keepAlive)
	}
}

func reset(timer *time.Timer, d time.Duration, f func()) *time.Timer {
	if timer == nil {
		return time.AfterFunc(d, f)
	}
	timer.Reset(d)
	return timer
}
