package leaselock

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// A registration is one name's Lease, with the steps that a Registry's methods are made of.
type registration struct {
	lease    txn.Lease
	observer observe.Observer
	format   record.NameFormat
	name     string
	lockTTL  time.Duration
	meta     record.Meta
}

func (r *Registry) registration(namespace, name string) registration {
	key := types.NamespacedName{Namespace: namespace, Name: r.format.LeaseName(name)}
	return registration{
		lease: r.client.lease(key, r.settings), observer: r.client.observer(key, r.settings),
		format: r.format, name: name, lockTTL: r.settings.ttl, meta: r.settings.meta,
	}
}

func (e registration) resource() schema.GroupResource {
	return schema.GroupResource{Resource: e.format.EntityType}
}

// checkRegistered returns NotFound unless the name is registered. One that only a finalizer keeps is not.
func (e registration) checkRegistered(v txn.View) error {
	if v.Exists && !v.Terminating {
		return nil
	}
	return e.explainDeletion(v, apierrors.NewNotFound(e.resource(), record.NameText(e.name)))
}

func (e registration) explainDeletion(v txn.View, err error) error {
	if v.Terminating {
		return fmt.Errorf("%w: its Lease is being deleted, and waits for the finalizers %q", err, v.Finalizers)
	}
	return err
}

// belongsTo gives the benefit of the doubt to a record that names no owner, or it could never be freed.
func (e registration) belongsTo(v txn.View, owner types.NamespacedName) bool {
	stored := e.format.Owner(v.Record)
	return owner == anyOwner || stored.Name == "" || stored == owner
}

func dryRun(ctx context.Context) bool {
	req, err := admission.RequestFromContext(ctx)
	return err == nil && ptr.Deref(req.DryRun, false)
}

// change is a txn.Run, except that a dry run stops short of the write.
func (e registration) change(ctx context.Context, from txn.View, decide txn.Decision) (txn.Result, error) {
	if !dryRun(ctx) {
		return e.lease.Run(ctx, txn.Brief(), from, decide)
	}
	return e.lease.Run(ctx, txn.Brief(), txn.View{}, func(v txn.View, facts txn.Facts) (*record.Write, error) {
		_, err := decide(v, facts)
		return nil, err
	})
}

func (e registration) owner(ctx context.Context) (types.NamespacedName, error) {
	v, err := e.lease.Read(ctx)
	if err == nil {
		err = e.checkRegistered(v)
	}
	if err != nil {
		return anyOwner, err
	}
	return e.format.Owner(v.Record), nil
}

func (e registration) register(ctx context.Context, owner types.NamespacedName) (txn.Result, error) {
	absent := txn.View{Reading: record.Reading{Record: record.Absent(e.lease.Key)}, Source: txn.Remembered}
	return e.change(ctx, absent, func(v txn.View, facts txn.Facts) (*record.Write, error) {
		switch {
		case !v.Exists:
			return e.format.Register(v.Record, e.name, owner, e.meta), nil
		case facts.Unsure && !v.Terminating && e.format.Owner(v.Record) == owner:
			return nil, nil // The reply was lost.
		}
		return nil, e.explainDeletion(v, apierrors.NewAlreadyExists(e.resource(), record.NameText(e.name)))
	})
}

func (e registration) deregister(ctx context.Context, owner types.NamespacedName) error {
	if dryRun(ctx) {
		return nil
	}
	var first txn.View
	_, _, err := e.lease.DeleteIf(ctx, txn.View{}, func(v txn.View) bool {
		if !first.Exists {
			first = v
		}
		// A registration made since this call began is not the one that it was asked to free.
		return e.belongsTo(v, owner) && v.UID == first.UID
	})
	return err
}

// lock locks the name. If it fails with a *HeldError, the View shows the lock that is in the way.
func (e registration) lock(ctx context.Context, owner types.NamespacedName) (txn.View, error) {
	nonce := chance.From(ctx).Nonce()
	res, err := e.change(ctx, txn.View{}, func(v txn.View, _ txn.Facts) (*record.Write, error) {
		if err := e.checkRegistered(v); err != nil {
			return nil, err
		}
		if !e.belongsTo(v, owner) {
			return nil, fmt.Errorf("%w by %v: it belongs to %v", ErrNotHeld, owner, e.format.Owner(v.Record))
		}
		if left := v.UntilNameUnlocked(e.lockTTL); left > 0 && !v.NameLockedBy(nonce) {
			return nil, refusal(v.Key, v.Holdings[0].Blocking(left))
		}
		return v.LockName(nonce, e.lockTTL), nil
	})
	if err != nil && res.Unsure {
		// Nobody would know to unlock it. If this fails too, the lock expires.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTime)
		defer cancel()
		_, _ = e.change(ctx, txn.View{}, func(v txn.View, _ txn.Facts) (*record.Write, error) {
			if !v.NameLockedBy(nonce) {
				return nil, nil
			}
			return v.UnlockName(), nil
		})
	}
	return res.View, err
}

// undoTime limits taking back a lock that may or may not have landed.
const undoTime = 500 * time.Millisecond

// unlock ends the lock that locked shows, or else the one that it finds.
func (e registration) unlock(ctx context.Context, locked txn.View) error {
	_, err := e.tryUnlock(ctx, locked)
	return err
}

// tryUnlock is unlock, and also reports whether the lock is known to have stood until this call ended it.
func (e registration) tryUnlock(ctx context.Context, locked txn.View) (stood bool, _ error) {
	res, err := e.change(ctx, locked.Hint(), func(v txn.View, _ txn.Facts) (*record.Write, error) {
		switch {
		case locked.Exists && !v.SameAcquisition(locked.Record):
			return nil, nil // It has ended, perhaps by an attempt whose reply was lost.
		case !locked.Exists && e.checkRegistered(v) != nil:
			return nil, e.checkRegistered(v)
		case !v.NameLocked() && !dryRun(ctx): // A dry run's TryLock has locked nothing.
			return nil, fmt.Errorf("%w: the name is not locked", ErrNotHeld)
		}
		locked = v
		return v.UnlockName(), nil
	})
	return err == nil && res.Source == txn.Written, err
}

// deleteLocked deletes the registration, provided that it still has the lock that locked shows. It fails with
// errLockEnded if the name is still there without that lock.
func (e registration) deleteLocked(ctx context.Context, locked txn.View) (txn.Facts, error) {
	stands := false
	_, facts, err := e.lease.DeleteIf(ctx, locked.Hint(), func(v txn.View) bool {
		same := v.SameAcquisition(locked.Record)
		stands = !same && v.UID == locked.UID && e.format.Owner(v.Record) == e.format.Owner(locked.Record)
		return same
	})
	if err == nil && stands {
		err = errLockEnded
	}
	return facts, err
}

var errLockEnded = errors.New("someone else has unlocked the name, or taken its lock over")
