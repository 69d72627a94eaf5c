// Package names keeps the names of a Registry: registering, locking and renaming.
package names

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// An Entry is one name's Lease, with the steps that a Registry's methods are made of.
type Entry struct {
	Lease    txn.Lease
	Observer observe.Observer
	Refuse   errs.Refuser
	Format   record.NameFormat
	Name     string
	LockTTL  time.Duration
	Meta     record.Meta
	DryRun   bool // each step gives its usual answer, and writes nothing
}

// AnyOwner matches every record. No real owner has an empty name.
var AnyOwner types.NamespacedName

// Register gives the name to owner.
func (e Entry) Register(ctx context.Context, owner types.NamespacedName) error {
	_, err := e.register(ctx, owner)
	return err
}

// TryLock locks the name, whoever has it.
func (e Entry) TryLock(ctx context.Context) error {
	_, err := e.lock(ctx, AnyOwner)
	return err
}

// Unlock unlocks the name, whoever has locked it.
func (e Entry) Unlock(ctx context.Context) error { return e.unlock(ctx, txn.View{}) }

func (e Entry) resource() schema.GroupResource {
	return schema.GroupResource{Resource: e.Format.EntityType}
}

// checkRegistered returns NotFound unless the name is registered. One that only a finalizer keeps is not.
func (e Entry) checkRegistered(v txn.View) error {
	if v.Exists && !v.Terminating {
		return nil
	}
	return e.explainDeletion(v, apierrors.NewNotFound(e.resource(), record.NameText(e.Name)))
}

func (e Entry) explainDeletion(v txn.View, err error) error {
	if v.Terminating {
		return fmt.Errorf("%w: its Lease is being deleted, and waits for the finalizers %q", err, v.Finalizers)
	}
	return err
}

// belongsTo gives the benefit of the doubt to a record that names no owner, or it could never be freed.
func (e Entry) belongsTo(v txn.View, owner types.NamespacedName) bool {
	stored := e.Format.Owner(v.Record)
	return owner == AnyOwner || stored.Name == "" || stored == owner
}

// change is a txn.Run, except that a dry run stops short of the write.
func (e Entry) change(ctx context.Context, from txn.View, decide txn.Decision) (txn.Result, error) {
	if !e.DryRun {
		return e.Lease.Run(ctx, txn.Brief(), from, decide)
	}
	return e.Lease.Run(ctx, txn.Brief(), txn.View{}, func(v txn.View, facts txn.Facts) (*record.Write, error) {
		_, err := decide(v, facts)
		return nil, err
	})
}

// Owner returns who has the name.
func (e Entry) Owner(ctx context.Context) (types.NamespacedName, error) {
	v, err := e.Lease.Read(ctx)
	if err == nil {
		err = e.checkRegistered(v)
	}
	if err != nil {
		return AnyOwner, err
	}
	return e.Format.Owner(v.Record), nil
}

func (e Entry) register(ctx context.Context, owner types.NamespacedName) (txn.Result, error) {
	absent := txn.View{Reading: record.Reading{Record: record.Absent(e.Lease.Key)}, Source: txn.Remembered}
	return e.change(ctx, absent, func(v txn.View, facts txn.Facts) (*record.Write, error) {
		switch {
		case !v.Exists:
			return e.Format.Register(v.Record, e.Name, owner, e.Meta), nil
		case facts.Unsure && !v.Terminating && e.Format.Owner(v.Record) == owner:
			return nil, nil // The reply was lost.
		}
		return nil, e.explainDeletion(v, apierrors.NewAlreadyExists(e.resource(), record.NameText(e.Name)))
	})
}

// Deregister frees the name, if owner has it.
func (e Entry) Deregister(ctx context.Context, owner types.NamespacedName) error {
	if e.DryRun {
		return nil
	}
	var first txn.View
	_, _, err := e.Lease.DeleteIf(ctx, txn.View{}, func(v txn.View) bool {
		if !first.Exists {
			first = v
		}
		// A registration made since this call began is not the one that it was asked to free.
		return e.belongsTo(v, owner) && v.UID == first.UID
	})
	return err
}

// lock locks the name. If it fails with a *HeldError, the View shows the lock that is in the way.
func (e Entry) lock(ctx context.Context, owner types.NamespacedName) (txn.View, error) {
	nonce := chance.From(ctx).Nonce()
	res, err := e.change(ctx, txn.View{}, func(v txn.View, _ txn.Facts) (*record.Write, error) {
		if err := e.checkRegistered(v); err != nil {
			return nil, err
		}
		if !e.belongsTo(v, owner) {
			return nil, fmt.Errorf("%w by %v: it belongs to %v", errs.ErrNotHeld, owner, e.Format.Owner(v.Record))
		}
		if left := v.UntilNameUnlocked(e.LockTTL); left > 0 && !v.NameLockedBy(nonce) {
			return nil, e.Refuse(v.Key, v.Holdings[0].Blocking(left))
		}
		return v.LockName(nonce, e.LockTTL), nil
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
func (e Entry) unlock(ctx context.Context, locked txn.View) error {
	_, err := e.tryUnlock(ctx, locked)
	return err
}

// tryUnlock is unlock, and also reports whether the lock is known to have stood until this call ended it.
func (e Entry) tryUnlock(ctx context.Context, locked txn.View) (stood bool, _ error) {
	res, err := e.change(ctx, locked.Hint(), func(v txn.View, _ txn.Facts) (*record.Write, error) {
		switch {
		case locked.Exists && !v.SameAcquisition(locked.Record):
			return nil, nil // It has ended, perhaps by an attempt whose reply was lost.
		case !locked.Exists && e.checkRegistered(v) != nil:
			return nil, e.checkRegistered(v)
		case !v.NameLocked() && !e.DryRun: // A dry run's TryLock has locked nothing.
			return nil, fmt.Errorf("%w: the name is not locked", errs.ErrNotHeld)
		}
		locked = v
		return v.UnlockName(), nil
	})
	return err == nil && res.Source == txn.Written, err
}

// deleteLocked deletes the registration, provided that it still has the lock that locked shows. It fails with
// errLockEnded if the name is still there without that lock.
func (e Entry) deleteLocked(ctx context.Context, locked txn.View) (txn.Facts, error) {
	stands := false
	_, facts, err := e.Lease.DeleteIf(ctx, locked.Hint(), func(v txn.View) bool {
		same := v.SameAcquisition(locked.Record)
		stands = !same && v.UID == locked.UID && e.Format.Owner(v.Record) == e.Format.Owner(locked.Record)
		return same
	})
	if err == nil && stands {
		err = errLockEnded
	}
	return facts, err
}

var errLockEnded = errors.New("someone else has unlocked the name, or taken its lock over")
