package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/leaselock/leaselock"
)

const namespace = "default"

// runManager returns once ctx has ended and nothing of this process is left on any Lease.
func runManager(ctx context.Context, cfg *rest.Config, metricsAddress string) error {
	mgr, err := manager.New(cfg, manager.Options{
		Cache:   cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		Metrics: metricsserver.Options{BindAddress: metricsAddress},
	})
	if err != nil {
		return err
	}
	locks, err := leaselock.NewForConfig(mgr.GetConfig(), leaselock.WithMetrics(metrics.Registry))
	if err != nil {
		return err
	}
	if err := mgr.AddHealthzCheck("locks", locks.Healthz); err != nil {
		return err
	}
	// A lock does not refresh the manager's cache, so reads inside it must go past that.
	r := reconciler{Client: leaselock.Guard(mgr.GetClient(), mgr.GetAPIReader()), locks: locks}
	waits := leaselock.NewWaitlist()
	err = builder.ControllerManagedBy(mgr).
		For(&allocation{}).
		WatchesRawSource(waits).
		WithOptions(controller.Options{MaxConcurrentReconciles: 4}).
		Complete(waits.Wrap(r))
	if err != nil {
		return err
	}
	err = mgr.Start(ctx)
	// Without this, what the Client still keeps would block other replicas until it expires.
	flush, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	return errors.Join(err, locks.Flush(flush))
}
