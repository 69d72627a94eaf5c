package leaselock

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// A LabelLease is one holder's way to lease resources that have only labels to keep a lease in, inside
// Kubernetes or outside it. It is safe for concurrent use.
//
// It is weaker than a Lock or a Claim. Expiry rests on wall clocks alone: a contender whose clock is ahead
// enters early by that much. Exclusion rests on the labels being saved by a conditional write. There is no
// fencing token.
type LabelLease struct {
	holder     string
	keys       record.LabelKeys
	ttl        time.Duration
	renewBelow time.Duration
}

// NewLabelLease returns the LabelLease for holder, which must be a valid label value. It needs [WithTTL], and
// also takes [WithRenewBelow] and [WithLabelKeys].
func NewLabelLease(holder string, opts ...Option) (*LabelLease, error) {
	// The default keys have no slash, which the labels of many clouds cannot hold.
	defaults := settings{labelKeys: record.LabelKeys{Holder: "leaselock-holder", Expiry: "leaselock-expiry"}}
	s, err := defaults.with(atLabelLease, opts)
	if err == nil {
		err = checkLabelLease(holder, s)
	}
	if err != nil {
		return nil, failure("new label lease", err)
	}
	return &LabelLease{holder: holder, keys: s.labelKeys, ttl: s.ttl, renewBelow: s.renewBelow}, nil
}

func checkLabelLease(holder string, s settings) error {
	problem := cmp.Or(checkText("the holder", holder, maxHolder), checkLabels(map[string]string{"holder": holder}))
	if problem != "" {
		return invalid("the holder is no label value, so pass it through SafeName: " + problem)
	}
	if s.ttl == 0 {
		return invalid("say how long the lease lasts: pass WithTTL")
	}
	return s.checkRenewBelow()
}

// Keys returns the keys of the two labels.
func (l *LabelLease) Keys() (holder, expiry string) { return l.keys.Holder, l.keys.Expiry }

// Holder returns whom labels name as the holder, and until when. The lease is live if holder is not empty and
// expires is in the future. A missing or unreadable expiry is the zero time.
func (l *LabelLease) Holder(labels map[string]string) (holder string, expires time.Time) {
	return l.keys.Read(labels)
}

// SoftObtain takes or renews the lease in labels, and reports whether it changed them. If it did, the lease is
// not held until the caller has saved them, conditionally on the version that they were read from. If another
// has the lease, it fails with a [*HeldError] and changes nothing.
func (l *LabelLease) SoftObtain(labels map[string]string) (changed bool, err error) {
	if labels == nil {
		return false, failure("obtain label lease", invalid("the label map is nil: pass an empty one"))
	}
	changed, err = l.obtain(labels)
	return changed, failure("obtain label lease", err)
}

// SoftRelease removes the holder's label from labels, which the caller must then save. It fails with a
// [*HeldError] if another has the lease, and with [ErrNotHeld] if it is free or has expired.
func (l *LabelLease) SoftRelease(labels map[string]string) error {
	_, err := l.release(labels)
	return failure("release label lease", err)
}

// Obtain is [LabelLease.SoftObtain] on the labels in store, saved. It returns when the lease expires. Any
// number of Obtains need one Release.
func (l *LabelLease) Obtain(ctx context.Context, store LabelStore) (expires time.Time, err error) {
	labels, err := editLabels(ctx, store, l.obtain)
	_, expires = l.Holder(labels)
	return expires, failure("obtain label lease", err)
}

// Release is [LabelLease.SoftRelease] on the labels in store, saved.
func (l *LabelLease) Release(ctx context.Context, store LabelStore) error {
	_, err := editLabels(ctx, store, l.release)
	return failure("release label lease", err)
}

// left returns how long this holder's lease in labels has left, or a *HeldError if another's is live.
func (l *LabelLease) left(labels map[string]string, now time.Time) (time.Duration, error) {
	holder, expires := l.Holder(labels)
	switch {
	case holder == "" || !expires.After(now):
		return 0, nil
	case holder != l.holder:
		return 0, heldBy(types.NamespacedName{}, holder, expires.Sub(now))
	}
	return expires.Sub(now), nil
}

func (l *LabelLease) obtain(labels map[string]string) (changed bool, err error) {
	now := time.Now()
	left, err := l.left(labels, now)
	// Renewal never shortens a lease, and the threshold is at most the TTL.
	if err != nil || left >= cmp.Or(l.renewBelow, l.ttl) {
		return false, err
	}
	l.keys.Set(labels, l.holder, now.Add(l.ttl))
	return true, nil
}

func (l *LabelLease) release(labels map[string]string) (changed bool, err error) {
	left, err := l.left(labels, time.Now())
	if err != nil {
		return false, err
	}
	if left == 0 {
		return false, fmt.Errorf("%w by %q: the lease is free or has expired", ErrNotHeld, l.holder)
	}
	delete(labels, l.keys.Holder)
	return true, nil
}

// editLabels applies edit to the labels in store, again and again until no other writer comes between.
func editLabels(
	ctx context.Context, store LabelStore, edit func(map[string]string) (bool, error),
) (map[string]string, error) {
	if isNil(store) {
		return nil, invalid("the LabelStore is nil: pass one, such as ObjectLabels returns")
	}
	var labels map[string]string
	err := txn.UntilWon(ctx, func() (bool, error) {
		stored, version, err := store.Labels(ctx)
		if err != nil {
			return false, err
		}
		labels = record.Merge(stored, nil)
		if changed, err := edit(labels); !changed {
			return true, err
		}
		return store.SwapLabels(ctx, version, labels)
	})
	if err != nil {
		return nil, err
	}
	return labels, nil
}
