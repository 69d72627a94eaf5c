package leaselock

import (
	"context"
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

const maxRenewAfter = 10 * time.Minute

// Status describes a Lease at one moment, whoever holds it.
type Status struct {
	// Key names the Lease.
	Key types.NamespacedName
	// Holder is empty if the Lease is free or absent. For a Lock it is the identity, without the random part.
	Holder string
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
	// Waiters has the identities of the Locks in the queue, first in line first. It shows at most 32, and
	// one for each Client, however many of its goroutines wait.
	Waiters []string

	// Labels, Annotations and OwnerReferences are copies of the Lease's own.
	Labels, Annotations map[string]string
	OwnerReferences     []metav1.OwnerReference

	seen *record.Record // identifies the acquisition to ForceRelease
}

// Inspect reads a Lease from the server. An absent Lease gives a free Status.
func (c *Client) Inspect(ctx context.Context, key types.NamespacedName, opts ...Option) (Status, error) {
	t, err := c.target(c.defaults, atInspect, key, opts)
	if err != nil {
		return unknownStatus(key), failureOn("inspect", key, err)
	}
	v, err := t.look(ctx)
	return t.status(v), failureOn("inspect", t.key, err)
}

// look reads the Lease.
func (t *target) look(ctx context.Context) (view, error) {
	return t.exchange(requestTimeout).run(ctx, view{}, func(view) (*record.Write, error) { return nil, nil })
}

func unknownStatus(key types.NamespacedName) Status {
	return Status{Key: key, RenewAfter: maxRenewAfter}
}

func (t *target) status(v view) Status {
	s := unknownStatus(t.key)
	if v.source < observed {
		return s
	}
	s.seen = &v.Record
	s.Labels, s.Annotations = maps.Clone(v.Labels), maps.Clone(v.Annotations)
	for _, owner := range v.Owners {
		s.OwnerReferences = append(s.OwnerReferences, *owner.DeepCopy())
	}
	for _, w := range v.Queue().Waiters {
		s.Waiters = append(s.Waiters, w.Name())
	}
	if v.Free() {
		return s
	}
	s.Holder, s.Acquired, s.Renewed = v.HolderName(), v.Acquired(), v.Renewed()
	s.Expired = t.untilExpired(v) <= 0

	now := t.now()
	left := t.untilLapsed(v, now)
	if left != record.Forever {
		s.Expires = now.Local.Add(left)
	}
	s.RenewAfter = clamp(min(left/2, t.untilOverdue(v, now)), minAdvice, maxRenewAfter)
	return s
}

// untilLapsed returns how long the holder of the Lease in v may still count on it.
func (t *target) untilLapsed(v view, now record.Now) time.Duration {
	return v.UntilLapsed(time.Since(v.since), now, t.skew)
}

// untilOverdue returns how much of WithMaxHold the hold in v has left.
func (t *target) untilOverdue(v view, now record.Now) time.Duration {
	if t.maxHold == 0 || v.Acquired().IsZero() {
		return record.Forever
	}
	return v.Acquired().Add(t.maxHold).Sub(now.Stamp)
}
