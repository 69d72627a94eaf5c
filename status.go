package leaselock

import (
	"context"
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/claim"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

const maxRenewAfter = 10 * time.Minute

// Status describes a Lease at one moment, whoever holds it, or one share on it.
type Status struct {
	// Key names the Lease.
	Key types.NamespacedName
	// Holder is empty if the Lease is free or absent. For a Lock it is the identity, without the random part.
	// For a Lease that has shares it is "leaselock-shares".
	Holder string
	// Reason is what the holder gave to [WithReason].
	Reason string
	// Data is a copy of what the holder of a Claim gave to [WithData]. It is nil if there is none.
	Data map[string]string
	// Acquired and Renewed are the times that the holder wrote. They are zero if it wrote none.
	Acquired, Renewed time.Time
	// Expires is the earliest that the hold can end, by the local clock: a holder counts on it until then.
	// It is zero if the Lease is free or never expires.
	Expires time.Time
	// Expired reports that others may take the Lease now. That can be later than Expires, since they must
	// allow for clock skew.
	Expired bool
	// RenewAfter says when a holder should call again: after half the time that is left, or when
	// [WithMaxHold] runs out. It is kept between 100 ms and 10 min so that it can serve as a RequeueAfter.
	RenewAfter time.Duration
	// Waiters names who is in the queue, from the front: a Lock's identity, or a Claim's holder.
	// It shows at most 32, and one for each Client, however many of its goroutines wait.
	Waiters []string

	// Shares describes each share on the Lease, in the order of their slots. The Lease's own Expires is then
	// the latest of theirs, and it has Expired once they all have.
	Shares []Status
	// Slot and Limit are those of a share. For a Lease that has shares, Limit is the lowest of theirs.
	// Otherwise both are zero.
	Slot, Limit int

	// Labels, Annotations and OwnerReferences are copies of the Lease's own.
	Labels, Annotations map[string]string
	OwnerReferences     []metav1.OwnerReference

	seen *sighted
}

// sighted identifies the acquisitions in a Status to ForceRelease.
type sighted struct {
	lease    record.Record
	holdings []record.Holding
}

// Inspect reads a Lease from the server. An absent Lease gives a free Status.
func (c *Client) Inspect(ctx context.Context, key types.NamespacedName, opts ...Option) (Status, error) {
	s, key, err := c.defaults.forKey(atInspect, key, opts)
	if err != nil {
		return unknownStatus(key), failureOn("inspect", key, err)
	}
	v, err := c.lease(key, s).Read(ctx)
	return leaseStatus(key, v, s.maxHold), failureOn("inspect", key, err)
}

func unknownStatus(key types.NamespacedName) Status {
	return Status{Key: key, RenewAfter: maxRenewAfter}
}

// vacantStatus describes all of the Lease in v but its holders.
func vacantStatus(v txn.View) Status {
	s := unknownStatus(v.Key)
	s.seen = &sighted{lease: v.Record}
	s.Labels, s.Annotations = maps.Clone(v.Labels), maps.Clone(v.Annotations)
	for _, owner := range v.Owners {
		s.OwnerReferences = append(s.OwnerReferences, *owner.DeepCopy())
	}
	for _, e := range v.Queue().Entries {
		s.Waiters = append(s.Waiters, e.Name())
	}
	return s
}

func leaseStatus(key types.NamespacedName, v txn.View, maxHold time.Duration) Status {
	if v.Source < txn.Observed {
		return unknownStatus(key)
	}
	lease := vacantStatus(v)
	switch {
	case len(v.Holdings) == 0:
		return lease
	case !v.Shared():
		return lease.of(v, v.Holdings[0], maxHold)
	}
	s := lease
	s.seen = &sighted{lease: v.Record, holdings: v.Holdings}
	s.Holder, s.Acquired, s.Renewed = record.GroupName, v.Acquired(), v.Renewed()
	s.Limit, s.Expired = record.MaxLimit, true
	for i, h := range v.Holdings {
		share := lease.of(v, h, maxHold)
		s.Shares = append(s.Shares, share)
		s.Limit, s.Expired, s.RenewAfter = min(s.Limit, h.Limit), s.Expired &&
			share.Expired, min(s.RenewAfter, share.RenewAfter)
		if i == 0 || !s.Expires.IsZero() && (share.Expires.IsZero() || share.Expires.After(s.Expires)) {
			s.Expires = share.Expires
		}
	}
	return s
}

// of returns s, a vacantStatus, filled in with one holding.
func (s Status) of(v txn.View, h record.Holding, maxHold time.Duration) Status {
	s.seen = &sighted{lease: v.Record, holdings: []record.Holding{h}}
	s.Holder, s.Reason, s.Slot, s.Limit = h.Name(), h.Reason, h.Slot, h.Limit
	s.Acquired, s.Renewed, s.Expired = h.Acquired, h.Renewed, v.UntilExpired(h) <= 0
	s.Data = h.Payload.Data()
	left := v.UntilLapsed(h)
	if left != record.Forever {
		s.Expires = v.Now.Local.Round(0).Add(left)
	}
	s.RenewAfter = clamp(min(left/2, claim.UntilOverdue(h, v.Now, maxHold)), minAdvice, maxRenewAfter)
	return s
}
