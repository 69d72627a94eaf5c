package leaselock

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// entry is one name's Lease, with the steps that a Registry's methods are made of.
type entry struct {
	*target
	format record.NameFormat
	name   string
}

func (r *Registry) entry(namespace, name string) entry {
	key := types.NamespacedName{Namespace: namespace, Name: r.format.LeaseName(name)}
	return entry{target: &target{settings: r.settings, client: r.client, key: key}, format: r.format, name: name}
}

func (e entry) resource() schema.GroupResource {
	return schema.GroupResource{Resource: e.format.EntityType}
}

func (e entry) notFound() error { return apierrors.NewNotFound(e.resource(), record.NameText(e.name)) }

// belongsTo gives the benefit of the doubt to a record that names no owner, or it could never be freed.
func (e entry) belongsTo(v view, owner types.NamespacedName) bool {
	stored := e.format.Owner(v.Record)
	return owner == anyOwner || stored.Name == "" || stored == owner
}

func dryRun(ctx context.Context) bool {
	req, err := admission.RequestFromContext(ctx)
	return err == nil && ptr.Deref(req.DryRun, false)
}

// change is run, except that a dry run stops short of the write.
func change(ctx context.Context, x *exchange, v view, decide decision) (view, error) {
	if !dryRun(ctx) {
		return x.run(ctx, v, decide)
	}
	return x.run(ctx, view{}, func(v view) (*record.Write, error) {
		_, err := decide(v)
		return nil, err
	})
}

func (e entry) owner(ctx context.Context) (types.NamespacedName, error) {
	v, err := e.look(ctx)
	if err == nil && !v.Exists {
		err = e.notFound()
	}
	return e.format.Owner(v.Record), err
}

func (e entry) register(ctx context.Context, owner types.NamespacedName) error {
	x := e.exchange(requestTimeout)
	_, err := change(ctx, x, view{Record: record.Absent(e.key), source: remembered}, func(v view) (*record.Write, error) {
		switch {
		case !v.Exists:
			return e.format.Register(v.Record, e.name, owner, e.meta), nil
		case x.unsure && e.format.Owner(v.Record) == owner:
			return nil, nil // The reply was lost.
		}
		return nil, apierrors.NewAlreadyExists(e.resource(), record.NameText(e.name))
	})
	return err
}

func (e entry) deregister(ctx context.Context, owner types.NamespacedName) error {
	if dryRun(ctx) {
		return nil
	}
	x := e.exchange(requestTimeout)
	var first view
	_, err := x.deleteIf(ctx, view{}, func(v view) bool {
		if !first.Exists {
			first = v
		}
		// A registration made since this call began is not the one that it was asked to free.
		return e.belongsTo(v, owner) && v.UID == first.UID
	})
	return err
}

func (e entry) lock(ctx context.Context, owner types.NamespacedName) (view, error) {
	nonce := newNonce()
	return change(ctx, e.exchange(requestTimeout), view{}, func(v view) (*record.Write, error) {
		timed := v
		timed.Record = v.WithDefaultTTL(e.ttl)
		switch {
		case !v.Exists:
			return nil, e.notFound()
		case !e.belongsTo(v, owner):
			return nil, fmt.Errorf("%w by %v: it belongs to %v", ErrNotHeld, owner, e.format.Owner(v.Record))
		case v.NameUnlocked(), v.NameLockedBy(nonce), e.untilExpired(timed) <= 0:
			return v.LockName(nonce, e.ttl, e.now().Stamp), nil
		}
		return nil, e.heldError(timed)
	})
}

// unlock ends the lock that locked shows, or else the one that it finds.
func (e entry) unlock(ctx context.Context, locked view) error {
	_, err := change(ctx, e.exchange(requestTimeout), locked.asHint(), func(v view) (*record.Write, error) {
		switch {
		case locked.Exists && !v.SameAcquisition(locked.Record):
			return nil, nil // It has ended, perhaps by an attempt whose reply was lost.
		case !v.Exists:
			return nil, e.notFound()
		case !v.NameLocked() && !dryRun(ctx): // A dry run's TryLock has locked nothing.
			return nil, fmt.Errorf("%w: the name is not locked", ErrNotHeld)
		}
		locked = v
		return v.UnlockName(), nil
	})
	return err
}

func (e entry) rename(ctx context.Context, to entry, owner types.NamespacedName) error {
	locked, err := e.lock(ctx, owner)
	rollBack := func(err error) error {
		if !locked.Exists {
			return err
		}
		return errors.Join(err, e.unlock(context.WithoutCancel(ctx), locked))
	}
	if err == nil {
		err = to.register(ctx, owner)
	} else {
		locked = view{}
	}
	if err != nil {
		// If owner has the new name already, this is a replay, and only the last step can be missing.
		if has, lookErr := to.owner(ctx); lookErr != nil || has != owner {
			return rollBack(err)
		}
	}
	if err = e.deregister(ctx, owner); err != nil && store.FaultOf(err) == store.Lasting && !passing(err) && ctx.Err() == nil {
		return rollBack(err)
	}
	if err != nil {
		// The old name may be gone. Refusing the rename would then leave owner with a name that it does not
		// hold, whereas admitting it can at worst leave a spare name registered.
		e.log(ctx).Error(err, "The old name may still be registered", "name", record.NameText(e.name))
	}
	return nil
}
