// Command clusterinit lets exactly one Machine initialise a cluster, and another take over when that one is
// deleted. The part to copy is initlock.go, and upgrade.go if it replaces a ConfigMap lock.
package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

func main() { demo.Main(story) }

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: "default", Name: name} }

func story(ctx context.Context, s demo.Stage) error {
	leases, err := leaselock.NewForConfig(s.Config())
	prod := &cluster{ObjectMeta: named("prod")}
	for _, obj := range []*machine{
		prod, {ObjectMeta: named("m0")}, {ObjectMeta: named("m1")}, {ObjectMeta: named("m2")},
	} {
		err = errors.Join(err, s.Admin.Create(ctx, obj))
	}
	if err != nil {
		return err
	}
	lock := initLock{leases: leases, reader: s.Admin}
	race := func(event string, machines ...string) error {
		var group errgroup.Group
		var winners atomic.Int32
		for _, name := range machines {
			group.Go(func() error {
				won, err := lock.tryLock(ctx, prod, name)
				if won {
					winners.Add(1)
				}
				return err
			})
		}
		err := group.Wait()
		s.Say(fmt.Sprintf("%s: %d of %v may initialise", event, winners.Load(), machines))
		return err
	}

	return errors.Join(
		race("a new cluster", "m0"),
		race("the next reconcile", "m0"),
		race("while m0 exists", "m1", "m2"),
		s.Admin.Delete(ctx, &machine{ObjectMeta: named("m0")}),
		race("once m0 is deleted", "m1", "m2"),
		lock.unlock(ctx, prod),
		lock.unlock(ctx, prod), // Unlocking nothing succeeds.
		race("after an unlock", "m0"),
	)
}
