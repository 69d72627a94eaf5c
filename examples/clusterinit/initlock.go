package main

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
)

// ConfigMaps stand in for Cluster API's types, so that the example needs no CRDs.
type (
	cluster = corev1.ConfigMap
	machine = corev1.ConfigMap
)

// initLock lets one Machine initialise each cluster.
type initLock struct {
	leases *leaselock.Client
	reader client.Reader // uncached: a cache may not have heard of a new Machine yet
}

func leaseKey(c *cluster) types.NamespacedName {
	return types.NamespacedName{Namespace: c.Namespace, Name: leaselock.SafeName(c.Name, "init")}
}

// tryLock reports whether the named Machine is the one to initialise c.
func (l initLock) tryLock(ctx context.Context, c *cluster, machineName string) (bool, error) {
	_, err := l.leases.Claim(ctx, leaseKey(c), machineName,
		leaselock.WithoutExpiry(),
		leaselock.WithLabels(map[string]string{"cluster.x-k8s.io/cluster-name": c.Name}),
		leaselock.WithOwner(c, scheme.Scheme),
		leaselock.WithTakeoverIf(func(ctx context.Context, held leaselock.Status) (bool, error) {
			err := l.reader.Get(ctx, types.NamespacedName{Namespace: c.Namespace, Name: held.Holder}, &machine{})
			return apierrors.IsNotFound(err), client.IgnoreNotFound(err)
		}))
	if errors.Is(err, leaselock.ErrHeld) {
		return false, nil
	}
	return err == nil, err
}

// unlock is for anyone to call once the cluster is up.
func (l initLock) unlock(ctx context.Context, c *cluster) error {
	seen, err := l.leases.Inspect(ctx, leaseKey(c))
	if err != nil {
		return err
	}
	return l.leases.ForceRelease(ctx, seen, leaselock.WithDeleteOnRelease())
}
