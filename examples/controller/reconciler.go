package main

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

// ConfigMaps stand in for custom resources, so that the example needs no CRDs.
type (
	// A pool has a "cidr", and for each address that it has given out, the name of the allocation.
	pool = corev1.ConfigMap
	// An allocation names its pool in poolLabel, and gets an "address".
	allocation     = corev1.ConfigMap
	allocationList = corev1.ConfigMapList
)

const poolLabel = "ipam.example.com/pool"

type reconciler struct {
	client.Client // from leaselock.Guard
	locks         *leaselock.Client
}

// +kubebuilder:rbac:groups=coordination.k8s.io,resources=leases,verbs=get;create;patch;watch,namespace=default
// +kubebuilder:rbac:groups="",resources=configmaps,verbs=get;list;watch;update,namespace=default

func (r reconciler) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	var wanted allocation
	if err := r.Get(ctx, req.NamespacedName, &wanted); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	poolName := wanted.Labels[poolLabel]
	if poolName == "" || wanted.Data["address"] != "" {
		return reconcile.Result{}, nil
	}
	// Under a backlog, the allocations of a quarter of a second share one acquisition.
	lock, err := r.locks.NewLock(lockKey(req.Namespace, poolName), leaselock.WithBatching(250*time.Millisecond))
	if err != nil {
		return reconcile.Result{}, err
	}
	// If the pool is busy this returns at once, and the Waitlist brings the request back on its turn.
	return reconcile.Result{}, leaselock.TryDo(ctx, lock, func(ctx context.Context) error {
		return r.allocate(ctx, req.NamespacedName, poolName)
	})
}

func lockKey(namespace, poolName string) types.NamespacedName {
	return types.NamespacedName{Namespace: namespace, Name: leaselock.SafeName("pool", poolName)}
}

// allocate runs under the pool's lock. It reads everything anew: with this context, Guard reads from the server.
func (r reconciler) allocate(ctx context.Context, key types.NamespacedName, poolName string) error {
	var from pool
	if err := r.Get(ctx, types.NamespacedName{Namespace: key.Namespace, Name: poolName}, &from); err != nil {
		return err
	}
	var all allocationList
	if err := r.List(ctx, &all, client.InNamespace(key.Namespace),
		client.MatchingLabels{poolLabel: poolName}); err != nil {
		return err
	}
	var wanted *allocation
	existing := sets.New[string]()
	for i, a := range all.Items {
		existing.Insert(a.Name)
		if a.Name == key.Name && a.Data["address"] == "" {
			wanted = &all.Items[i]
		}
	}
	if wanted == nil {
		return nil // The cache was behind: it has been served or deleted.
	}
	address, err := choose(&from, key.Name, existing)
	if err != nil {
		return err
	}

	// The pool is written first, and by Update. If this process is paused here until another has had the lock,
	// that Update conflicts, and nobody is given an address twice.
	from.Data[address] = key.Name
	if err := r.Update(ctx, &from); err != nil {
		return err
	}
	wanted.Data = map[string]string{"address": address}
	return r.Update(ctx, wanted)
}

// choose returns the address that an earlier attempt reserved for name, or else the lowest that is free.
func choose(p *pool, name string, existing sets.Set[string]) (string, error) {
	for address, owner := range p.Data {
		if owner == name && address != "cidr" {
			return address, nil
		}
	}
	cidr, err := netip.ParsePrefix(p.Data["cidr"])
	if err != nil {
		return "", err
	}
	for address := cidr.Addr().Next(); cidr.Contains(address); address = address.Next() {
		if !existing.Has(p.Data[address.String()]) {
			return address.String(), nil
		}
	}
	return "", fmt.Errorf("the pool %s is full", p.Name)
}
