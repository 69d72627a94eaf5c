package leaselock

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock/internal/names"
	"github.com/leaselock/leaselock/internal/record"
)

// A Registry keeps the names of one entity type unique within each namespace, for use in admission webhooks.
// Any text is a name, and names are compared exactly. An empty namespace means the Client's.
//
// If the context carries a dry-run admission.Request, every method gives its usual answer and writes nothing.
type Registry struct {
	client   *Client
	settings settings
	format   record.NameFormat
}

// NewRegistry returns the Registry for entityType. It makes no request. [WithTTL] sets how long a locked name
// stays locked if nobody unlocks it.
func (c *Client) NewRegistry(entityType string, opts ...Option) (*Registry, error) {
	s, err := c.defaults.with(atRegistry, opts)
	if err != nil {
		return nil, failure("new registry", err)
	}
	if problem := checkText("the entity type", entityType, maxHolder); problem != "" {
		return nil, failure("new registry", invalid(problem))
	}
	if strings.Contains(entityType+":", "::") {
		return nil, failure("new registry",
			invalid(
				`the entity type has "::" in it or ends in ":", `+
					`so its names could clash with another type's: rename it`))
	}
	format := record.NameFormat{EntityType: entityType, Prefix: cmp.Or(s.namePrefix, record.Prefix)}
	return &Registry{client: c, settings: s, format: format}, nil
}

// Register gives name to owner. If it is registered already, even to owner, the error satisfies
// apierrors.IsAlreadyExists.
func (r *Registry) Register(ctx context.Context, namespace, name string, owner types.NamespacedName) error {
	return r.withOwned(ctx, "register", namespace, name, owner, func(e names.Entry) error {
		return e.Register(ctx, owner)
	})
}

// Deregister frees name, locked or not, if owner has it or its record names no owner. If it is absent or
// someone else's, Deregister changes nothing and returns nil, so repeating a deletion is harmless.
func (r *Registry) Deregister(ctx context.Context, namespace, name string, owner types.NamespacedName) error {
	return r.withOwned(ctx, "deregister", namespace, name, owner, func(e names.Entry) error {
		return e.Deregister(ctx, owner)
	})
}

// ForceDeregister frees name whoever has it. It returns nil if name is absent.
func (r *Registry) ForceDeregister(ctx context.Context, namespace, name string) error {
	return r.with(ctx, "deregister", namespace, name, func(e names.Entry) error {
		return e.Deregister(ctx, names.AnyOwner)
	})
}

// Owner returns who has name. That is empty for an old record that does not say. If name is absent, the error
// satisfies apierrors.IsNotFound.
func (r *Registry) Owner(ctx context.Context, namespace, name string) (types.NamespacedName, error) {
	var owner types.NamespacedName
	err := r.with(ctx, "look up", namespace, name, func(e names.Entry) (err error) {
		owner, err = e.Owner(ctx)
		return err
	})
	return owner, err
}

// TryLock locks a registered name until [Registry.Unlock], or until the TTL is up. It fails with a
// [*HeldError] if name is locked, and with an error that satisfies apierrors.IsNotFound if it is absent.
func (r *Registry) TryLock(ctx context.Context, namespace, name string) error {
	return r.with(ctx, "lock", namespace, name, func(e names.Entry) error {
		return e.TryLock(ctx)
	})
}

// Unlock unlocks name, whoever locked it. It fails with [ErrNotHeld] if name is not locked, and with an error
// that satisfies apierrors.IsNotFound if it is absent.
func (r *Registry) Unlock(ctx context.Context, namespace, name string) error {
	return r.with(ctx, "unlock", namespace, name, func(e names.Entry) error { return e.Unlock(ctx) })
}

// Rename moves owner from one name to another: it locks the old, registers the new and frees the old. If the
// new name is someone else's, the old one is unlocked and the error satisfies apierrors.IsAlreadyExists.
// Repeating a Rename that succeeded succeeds. So does repeating one that crashed, but if that had not yet
// registered the new name, the old one may stay locked until the TTL is up.
//
// It fails as [Registry.TryLock] does if the old name is locked or absent, and with [ErrNotHeld] if that is
// someone else's. A Rename that fails takes the new name back where that is safe. Otherwise its error says
// that owner may have both.
func (r *Registry) Rename(ctx context.Context, namespace, from, to string, owner types.NamespacedName) error {
	return r.withOwned(ctx, "rename", namespace, from, owner, func(old names.Entry) error {
		if from == to {
			return nil
		}
		return names.Rename(ctx, old, r.entry(ctx, old.Lease.Key.Namespace, to), owner)
	})
}

func (r *Registry) withOwned(
	ctx context.Context, action, namespace, name string, owner types.NamespacedName, do func(names.Entry) error,
) error {
	return r.with(ctx, action, namespace, name, func(e names.Entry) error {
		problem := checkText("the owner's name", owner.Name, maxHolder)
		if problem == "" && owner.Namespace != "" {
			problem = checkNamespace(owner.Namespace)
		}
		if problem != "" {
			return invalid(problem)
		}
		return do(e)
	})
}

func (r *Registry) with(ctx context.Context, action, namespace, name string, do func(names.Entry) error) error {
	namespace, err := r.settings.resolveNamespace(namespace)
	if err == nil {
		err = do(r.entry(ctx, namespace, name))
	}
	return failure(fmt.Sprintf("%s the name %.100q", action, name), err)
}

func (r *Registry) entry(ctx context.Context, namespace, name string) names.Entry {
	key := types.NamespacedName{Namespace: namespace, Name: r.format.LeaseName(name)}
	review, _ := admission.RequestFromContext(ctx) // Outside a webhook it is empty.
	return names.Entry{
		Lease: r.client.lease(key, r.settings), Observer: r.client.observer(key, r.settings), Refuse: refusal,
		Format: r.format, Name: name, LockTTL: r.settings.ttl, Meta: r.settings.meta,
		DryRun: ptr.Deref(review.DryRun, false),
	}
}
