// Command controller runs a controller with four workers and one lock for each address pool, under the Role
// in role.yaml. The parts to copy are reconciler.go, reconciler_test.go and manager.go.
package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

//go:embed role.yaml
var roleYAML []byte

const requests = 20

func main() { demo.Main(story) }

func newPool(name string) *pool {
	return &pool{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Data: map[string]string{"cidr": "10.0.0.0/24"},
	}
}

func newAllocation(name, poolName string) *allocation {
	return &allocation{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{poolLabel: poolName}},
	}
}

func story(ctx context.Context, s demo.Stage) error {
	var role rbacv1.Role
	if err := yaml.UnmarshalStrict(roleYAML, &role); err != nil {
		return err
	}
	binding := &rbacv1.RoleBinding{
		ObjectMeta: role.ObjectMeta, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: role.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: role.Name}},
	}
	err := errors.Join(s.Admin.Create(ctx, &role), s.Admin.Create(ctx, binding),
		s.Admin.Create(ctx, newPool("blue")), s.Admin.Create(ctx, newPool("green")))
	for i := range requests {
		err = errors.Join(err, s.Admin.Create(ctx,
			newAllocation(fmt.Sprint("pod-", i), []string{"blue", "green"}[i%2])))
	}
	if err != nil {
		return err
	}

	cfg := s.Config()
	cfg.Impersonate.UserName = role.Name
	stop := demo.Serve(ctx, func(ctx context.Context) error { return runManager(ctx, cfg, "127.0.0.1:0") })
	var given []string
	err = demo.Until(ctx, func() (bool, error) {
		var all allocationList
		err := s.Admin.List(ctx, &all, client.InNamespace(namespace))
		given = nil
		for _, r := range all.Items {
			if r.Data["address"] != "" {
				given = append(given, r.Labels[poolLabel]+r.Data["address"])
			}
		}
		return len(given) == requests, err
	})
	if err = errors.Join(err, stop()); err != nil {
		return err
	}
	s.Say(fmt.Sprintf("%d requests on two pools got %d different addresses", requests, sets.New(given...).Len()))
	return report(ctx, s)
}

func report(ctx context.Context, s demo.Stage) error {
	locks, err := leaselock.NewForConfig(s.Config())
	if err != nil {
		return err
	}
	for status, err := range locks.List(ctx, namespace, nil) {
		if err != nil {
			return err
		}
		s.Say(fmt.Sprintf("after shutdown %.10s... has the holder %q", status.Key.Name, status.Holder))
	}
	families, err := metrics.Registry.Gather()
	for _, family := range families {
		if family.GetName() == "leaselock_locks_held" {
			s.Say(family.GetName(), fmt.Sprint(family.GetMetric()[0].GetGauge().GetValue()))
		}
	}
	return err
}
