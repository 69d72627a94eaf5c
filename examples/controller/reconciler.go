package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

// request stands in for a custom resource: it names a "pool", and gets an "address".
type request = corev1.ConfigMap

// inventory is the system outside Kubernetes that the lock guards. It refuses any call whose token is lower
// than the highest that it has seen for that pool.
type inventory interface {
	// Choose returns the address that owner has, or else the lowest free one.
	Choose(ctx context.Context, token int64, pool, owner string) (string, error)
	Assign(ctx context.Context, token int64, pool, owner, address string) error
}

type reconciler struct {
	client.Client
	locks     *leaselock.Client
	inventory inventory
}

// +kubebuilder:rbac:groups=coordination.k8s.io,resources=leases,verbs=get;create;patch;watch,namespace=default
// +kubebuilder:rbac:groups="",resources=configmaps,verbs=get;list;watch;patch,namespace=default

func (r reconciler) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	var wanted request
	if err := r.Get(ctx, req.NamespacedName, &wanted); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	pool := wanted.Data["pool"]
	if pool == "" || wanted.Data["address"] != "" {
		return reconcile.Result{}, nil
	}

	// One lock for each pool: workers on one pool take turns, and those on others go on. The time-out keeps a
	// busy pool from tying up every worker.
	lock, err := r.locks.NewLock(types.NamespacedName{Namespace: req.Namespace, Name: leaselock.SafeName("pool", pool)},
		leaselock.WithAcquireTimeout(5*time.Second))
	if err != nil {
		return reconcile.Result{}, err
	}
	done := wanted.DeepCopy()
	// On shutdown ctx ends, the work returns, and Do still frees the Lease.
	err = leaselock.Do(ctx, lock, func(ctx context.Context) error {
		token, _ := leaselock.Token(ctx)
		address, err := r.inventory.Choose(ctx, token, pool, req.String())
		if err != nil {
			return err
		}
		done.Data["address"] = address
		return r.inventory.Assign(ctx, token, pool, req.String(), address)
	})
	if held := (*leaselock.HeldError)(nil); errors.As(err, &held) {
		return reconcile.Result{RequeueAfter: held.RetryAfter}, nil
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{}, r.Patch(ctx, done, client.MergeFrom(&wanted))
}
