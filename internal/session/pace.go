package session

import (
	"time"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	minHedge = 300 * time.Millisecond
	maxHedge = 5 * time.Second

	// More shares than this get in each other's way: the server starts a patch over whenever another lands
	// first, so n writes at once cost it n² tries.
	manyShares     = 16
	spreadPerShare = 30 * time.Millisecond
)

// pace says when a hold writes. In a crowd of shares it writes less often, and further apart.
type pace struct {
	validity time.Duration
	crowd    int // how many more than manyShares the Lease has
	chance   chance.Source
}

func (s *Session) paceAt(v txn.View) pace {
	return pace{validity: s.cfg.Hold.Validity(), crowd: max(len(v.Holdings)-manyShares, 0), chance: chance.From(s.alive)}
}

// untilRenewal counts from the last write. The jitter spreads out the renewals of holds that began together.
// Outside a crowd it is narrow, so that well over half of the validity is always left for an outage.
func (p pace) untilRenewal() time.Duration {
	third := p.validity / 3
	if p.crowd > 0 {
		return third + p.chance.UpTo(third)
	}
	return third - third/10 + p.chance.UpTo(third/5)
}

// hedge returns how long a renewal may go unanswered before another is sent, once this much of the validity
// is used. They come closer together as the deadline nears, so that one falls just after the end of any
// outage that the hold can survive.
func (p pace) hedge(used time.Duration) time.Duration {
	return min(max((p.validity-used)/4, minHedge), maxHedge)
}

// renewalPolicy takes a function that tells how much of the validity is used.
func (p pace) renewalPolicy(used func() time.Duration) txn.Policy {
	if p.crowd > 0 {
		// A slow renewal is in the way of the others, and a second would be too. Give it up, and come back.
		return txn.Policy{Timeout: txn.TimeoutWithin(p.validity / 10)}
	}
	return txn.Policy{Timeout: txn.TimeoutWithin(p.validity), Hedge: func() time.Duration { return p.hedge(used()) }}
}

// untilRetry returns the pause after a renewal has failed.
func (p pace) untilRetry(used time.Duration) time.Duration {
	if p.crowd > 0 {
		return p.chance.UpTo(p.hedge(used))
	}
	return p.hedge(used) / 2
}

func (p pace) untilRelease() time.Duration {
	if p.crowd == 0 {
		return 0
	}
	return p.chance.UpTo(time.Duration(p.crowd) * spreadPerShare)
}
