// Command remediation holds a Node with a Claim through a remediation, and keeps it across a restart of the
// controller. The part to copy is reconciler.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

func main() { demo.Main(story) }

func runController(ctx context.Context, cfg *rest.Config) error {
	mgr, err := manager.New(cfg, manager.Options{
		Metrics:    metricsserver.Options{BindAddress: "0"},
		Controller: config.Controller{SkipNameValidation: ptr.To(true)}, // It starts twice in this process.
	})
	if err != nil {
		return err
	}
	leases, err := leaselock.NewForConfig(mgr.GetConfig())
	if err != nil {
		return err
	}
	if err := builder.ControllerManagedBy(mgr).For(&corev1.Node{}).
		Complete(remediator{mgr.GetClient(), leases}); err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func story(ctx context.Context, s demo.Stage) error {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker1", Labels: map[string]string{unhealthyLabel: ""}}}
	other, err := leaselock.NewForConfig(s.Config())
	if err = errors.Join(err, s.Admin.Create(ctx, node),
		s.Admin.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: leaseNamespace}})); err != nil {
		return err
	}
	// runUntil starts the controller, and stops it when the Node's Lease is as wanted.
	runUntil := func(want func(leaselock.Status) bool) (leaselock.Status, error) {
		stop := demo.Serve(ctx, func(ctx context.Context) error { return runController(ctx, s.Config()) })
		var status leaselock.Status
		err := demo.Until(ctx, func() (done bool, err error) {
			status, err = other.Inspect(ctx, leaseKey(node.Name))
			return want(status), err
		})
		return status, errors.Join(err, stop())
	}

	first, err := runUntil(func(now leaselock.Status) bool { return now.Holder != "" })
	if err != nil {
		return err
	}
	s.Say("worker1 is unhealthy, and claimed by", first.Holder)

	stopped, err := other.Claim(ctx, leaseKey(node.Name), "node-maintenance", leaselock.WithTTL(time.Hour))
	s.Say("the controller stops, and another operator tries:", demo.Outcome(err))

	second, err := runUntil(func(now leaselock.Status) bool { return now.Renewed.After(stopped.Renewed) })
	if err != nil {
		return err
	}
	s.Say("it restarts and renews; same acquisition:", fmt.Sprint(second.Acquired.Equal(first.Acquired)))

	if err := s.Admin.Delete(ctx, node); err != nil {
		return err
	}
	if err := s.Admin.Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}); err != nil {
		return err
	}
	if _, err := runUntil(func(now leaselock.Status) bool { return now.Holder == "" }); err != nil {
		return err
	}
	_, err = other.Claim(ctx, leaseKey(node.Name), "node-maintenance", leaselock.WithTTL(time.Hour))
	s.Say("worker1 comes back healthy, and the other operator tries:", demo.Outcome(err))
	return nil
}
