package session

import (
	"time"

	"github.com/leaselock/leaselock/internal/chance"
)

const (
	minHedge = 300 * time.Millisecond
	maxHedge = 5 * time.Second
)

// untilRenewal counts from the last write. The jitter spreads out the renewals of holds that began together.
// It is narrow, so that well over half of the validity is always left for an outage.
func (s *Session) untilRenewal() time.Duration {
	third := s.cfg.Hold.Validity() / 3
	return third - third/10 + chance.From(s.alive).UpTo(third/5)
}

// hedge returns how long a renewal may go unanswered before another is sent, once this much of the validity
// is used. They come closer together as the deadline nears, so that one falls just after the end of any
// outage that the hold can survive.
func (s *Session) hedge(used time.Duration) time.Duration {
	return min(max((s.cfg.Hold.Validity()-used)/4, minHedge), maxHedge)
}
