//go:build deep

package main

import (
	"context"
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

// configMapLock is all that an old replica has.
type configMapLock struct{ client.Client }

func (l configMapLock) tryLock(ctx context.Context, c *cluster, machineName string) (bool, error) {
	lock := &corev1.ConfigMap{ObjectMeta: named(c.Name + "-etcd-lock"), Data: map[string]string{"machine": machineName}}
	err := l.Create(ctx, lock)
	if apierrors.IsAlreadyExists(err) {
		err = l.Get(ctx, client.ObjectKeyFromObject(lock), lock)
	}
	return err == nil && lock.Data["machine"] == machineName, err
}

func (l configMapLock) unlock(ctx context.Context, c *cluster) error {
	return client.IgnoreNotFound(l.Delete(ctx, &corev1.ConfigMap{ObjectMeta: named(c.Name + "-etcd-lock")}))
}

func TestTheUpgradeRecipeBesideAnOldReplica(t *testing.T) {
	demo.Test(t, `
old m0 wins
new m1 waits
new m1 wins
old m0 waits
new m2 waits
new m1 wins
old m0 wins
`, func(ctx context.Context, s demo.Stage) error {
		leases, err := leaselock.NewForConfig(s.Config())
		prod, old := &cluster{ObjectMeta: named("prod")}, configMapLock{s.Admin}
		if err = errors.Join(err, s.Admin.Create(ctx, prod),
			s.Admin.Create(ctx, &machine{ObjectMeta: named("m1")})); err != nil {
			return err
		}
		upgraded := bothLocks{former: old, claim: initLock{leases: leases, reader: s.Admin}}
		try := func(replica, machineName string) error {
			won, err := map[string]formerLock{"old": old, "new": upgraded}[replica].tryLock(ctx, prod, machineName)
			s.Say(replica, machineName, map[bool]string{true: "wins", false: "waits"}[won])
			return err
		}
		return errors.Join(
			try("old", "m0"), try("new", "m1"), upgraded.unlock(ctx, prod),
			try("new", "m1"), try("old", "m0"),
			// This leaves m1's Claim. m2 then gets the ConfigMap alone, and must give it back.
			old.unlock(ctx, prod), try("new", "m2"), try("new", "m1"),
			upgraded.unlock(ctx, prod), try("old", "m0"),
		)
	})
}
