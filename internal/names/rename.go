package names

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// A rename moves an owner from one name to another.
//
// One rule keeps the owner from losing both: a name is deleted only under its lock, and only while the other
// name is either locked by the same rename or has just been registered by it. So two renames in opposite
// directions cannot each count on the name that the other deletes.
type rename struct {
	from, to Entry
	owner    types.NamespacedName
}

// Rename moves owner from one name to another.
func Rename(ctx context.Context, from, to Entry, owner types.NamespacedName) error {
	return rename{from: from, to: to, owner: owner}.run(ctx)
}

func (r rename) run(ctx context.Context) error {
	old, lockErr := r.from.lock(ctx, r.owner)
	undo := context.WithoutCancel(ctx)
	unlockOld := func(err error) error {
		if lockErr != nil {
			return err
		}
		return errors.Join(err, r.from.unlock(undo, old))
	}
	oldIsGone := apierrors.IsNotFound(lockErr) || errors.Is(lockErr, errs.ErrNotHeld)
	if lockErr != nil && !oldIsGone && !errors.Is(lockErr, errs.ErrHeld) {
		return lockErr
	}

	has, err := r.to.Owner(ctx)
	switch replay := err == nil && has == r.owner; {
	case replay && oldIsGone:
		return nil
	case replay:
		return r.finishReplay(ctx, old, unlockOld)
	case lockErr != nil:
		return lockErr
	case err != nil && !apierrors.IsNotFound(err):
		return unlockOld(err)
	}

	registered, err := r.to.register(ctx, r.owner)
	if err == nil && ctx.Err() != nil {
		err, registered.Unsure = txn.Interrupted(ctx, nil), true
	}
	if err != nil && !registered.Unsure {
		return unlockOld(err)
	}
	if err == nil {
		err = r.deleteOld(undo, old)
		if err == nil {
			return nil
		}
	}
	return r.takeBack(undo, old, err)
}

// finishReplay handles a rename whose owner has the new name already, so that only the last step is missing.
// The old name's lock may be that of the attempt that crashed.
func (r rename) finishReplay(ctx context.Context, old txn.View, unlockOld func(error) error) error {
	locked, err := r.to.lock(ctx, r.owner)
	if err != nil {
		return unlockOld(err)
	}
	ctx = context.WithoutCancel(ctx)
	err = r.deleteOld(ctx, old)
	_ = r.to.unlock(ctx, locked) // If this fails, the lock expires.
	if err != nil {
		return unlockOld(r.bothStand(err))
	}
	return nil
}

// deleteOld returns an error only if the old name is certain to stand.
func (r rename) deleteOld(ctx context.Context, old txn.View) error {
	if r.to.DryRun {
		return nil
	}
	facts, err := r.from.deleteLocked(ctx, old)
	if err != nil && facts.Unsure && !errors.Is(err, errLockEnded) {
		// Refusing the rename could leave the owner with a name that it does not hold, whereas admitting it can
		// at worst leave a spare name registered.
		r.from.Observer.SpareName(ctx, record.NameText(r.from.Name), err)
		return nil
	}
	return err
}

// takeBack undoes a rename that failed with cause, and may have registered the new name.
func (r rename) takeBack(ctx context.Context, old txn.View, cause error) error {
	locked, lockErr := r.to.lock(ctx, r.owner)
	stood, err := r.from.tryUnlock(ctx, old)
	if apierrors.IsNotFound(lockErr) || errors.Is(lockErr, errs.ErrNotHeld) {
		return errors.Join(cause, err) // The new name was never the owner's.
	}
	if lockErr != nil {
		return r.bothStand(errors.Join(cause, lockErr, err))
	}
	if stood { // Otherwise another rename may be deleting the old name, and counting on the new one.
		_, err = r.to.deleteLocked(ctx, locked)
		if err == nil {
			return cause
		}
	}
	return r.bothStand(errors.Join(cause, err, r.to.unlock(ctx, locked)))
}

func (r rename) bothStand(err error) error {
	return fmt.Errorf("%v may now have both this name and %.100q, so repeat the Rename or deregister one: %w",
		r.owner, r.to.Name, err)
}
