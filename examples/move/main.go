// Command move moves addresses between two pools, in both directions at once, under both pools' locks. The part
// to copy is move.
package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

// A pool has its addresses as keys.
type pool = corev1.ConfigMap

func main() { demo.Main(story) }

func key(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: "default", Name: name}
}

// move names the locks in whatever order it is given them. All sorts that out, so opposite moves cannot deadlock.
func move(ctx context.Context, c client.Client, locks *leaselock.Client, address, from, to string) error {
	fromLock, fromErr := locks.NewLock(key(from))
	toLock, toErr := locks.NewLock(key(to))
	if err := errors.Join(fromErr, toErr); err != nil {
		return err
	}
	return leaselock.Do(ctx, leaselock.All(fromLock, toLock), func(ctx context.Context) error {
		var source, target pool
		if err := errors.Join(c.Get(ctx, key(from), &source), c.Get(ctx, key(to), &target)); err != nil {
			return err
		}
		// Two writes are not one transaction. In this order a crash between them leaves the address in
		// neither pool, and never in both.
		delete(source.Data, address)
		if err := c.Update(ctx, &source); err != nil {
			return err
		}
		target.Data[address] = ""
		return c.Update(ctx, &target)
	})
}

func story(ctx context.Context, s demo.Stage) error {
	pools := []*pool{
		{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "blue"}, Data: map[string]string{
			"10.0.0.1": "", "10.0.0.2": "", "10.0.0.3": "",
		}},
		{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "green"}, Data: map[string]string{
			"10.0.1.1": "", "10.0.1.2": "", "10.0.1.3": "",
		}},
	}
	if err := errors.Join(s.Admin.Create(ctx, pools[0]), s.Admin.Create(ctx, pools[1])); err != nil {
		return err
	}
	var group errgroup.Group
	for _, m := range [][3]string{
		{"10.0.0.1", "blue", "green"}, {"10.0.0.2", "blue", "green"}, {"10.0.1.1", "green", "blue"},
		{"10.0.1.2", "green", "blue"},
	} {
		group.Go(func() error {
			locks, err := leaselock.NewForConfig(s.Config()) // As another process would have.
			if err != nil {
				return err
			}
			return move(ctx, leaselock.Guard(s.Admin, s.Admin), locks, m[0], m[1], m[2])
		})
	}
	err := group.Wait()
	for _, p := range pools {
		var now pool
		err = errors.Join(err, s.Admin.Get(ctx, key(p.Name), &now))
		s.Say(p.Name, fmt.Sprint(slices.Sorted(maps.Keys(now.Data))))
	}
	return err
}
