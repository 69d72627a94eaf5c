package leaselock

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/events"

	"github.com/leaselock/leaselock/internal/claim"
	"github.com/leaselock/leaselock/internal/record"
)

const (
	defaultTTL  = 15 * time.Second
	defaultSkew = 30 * time.Second
)

// site is a set of the calls that options are given to.
type site uint

const (
	atClient site = 1 << iota
	atLock
	atShare
	atClaim
	atExtend
	atUnclaim
	atInspect
	atForceRelease
	atRegistry
	atLabelLease

	atLocks   = atLock | atShare
	atRenewal = atClient | atLocks | atClaim | atExtend // wherever a Lease is taken or renewed
	atAnyKey  = atRenewal | atUnclaim | atInspect | atRegistry
)

func (p site) String() string {
	var names []string
	for i, name := range []string{
		"a Client", "NewLock", "NewSemaphore or NewReadLock",
		"Claim", "Extend", "Unclaim", "Inspect", "ForceRelease", "NewRegistry", "NewLabelLease",
	} {
		if p&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}

// settings is the sum of a Client's options and those of one call. Its maps are shared: replace, never change.
type settings struct {
	site site

	namespace  string
	identity   string
	logger     logr.Logger
	registerer prometheus.Registerer
	events     events.EventRecorder
	meta       record.Meta
	reason     string
	limit      int // record.Exclusive, unless it is a share

	ttl            time.Duration
	skew           time.Duration
	acquireTimeout time.Duration // zero for none, as are the next three
	maxHold        time.Duration
	renewBelow     time.Duration
	batch          time.Duration

	noKeepAlive     bool
	sharedCount     bool
	deleteOnRelease bool
	noExpiry        bool

	payload        record.Payload
	holderObject   *claim.HolderObject
	ownerNamespace string // of the object given to WithOwner, if that has one

	holderGone func(context.Context, Status) (bool, error)
	namePrefix string
	labelKeys  record.LabelKeys
}

// with returns s with opts applied, as given at p.
func (s settings) with(p site, opts []Option) (settings, error) {
	s.site = p
	for _, opt := range opts {
		if opt == nil {
			return s, invalid("an Option is nil: leave it out")
		}
		if err := opt(&s); err != nil {
			return s, err
		}
	}
	return s, nil
}

// maxKeep returns the lower of WithMaxHold and WithAcquireTimeout, or zero if there is neither.
func (s settings) maxKeep() time.Duration {
	if s.maxHold > 0 && s.acquireTimeout > 0 {
		return min(s.maxHold, s.acquireTimeout)
	}
	return max(s.maxHold, s.acquireTimeout)
}

// option builds an Option. apply returns what is wrong with the option's value, if anything.
func option(name string, applies site, apply func(*settings) (problem string)) Option {
	return func(s *settings) error {
		if s.site&applies == 0 {
			return invalid(fmt.Sprintf("%s does not apply to %v: give it to %v", name, s.site, applies))
		}
		if problem := apply(s); problem != "" {
			return invalid(name + ": " + problem)
		}
		return nil
	}
}
