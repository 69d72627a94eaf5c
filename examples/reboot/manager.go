package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/leaselock/leaselock"
)

// runManager returns once ctx has ended. Any number of replicas may run it at once.
func runManager(ctx context.Context, cfg *rest.Config) error {
	mgr, err := manager.New(cfg, manager.Options{Metrics: metricsserver.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	locks, err := leaselock.NewForConfig(mgr.GetConfig())
	if err != nil {
		return err
	}
	waits := leaselock.NewWaitlist()
	err = builder.ControllerManagedBy(mgr).
		For(&corev1.Node{}, builder.WithPredicates(predicate.AnnotationChangedPredicate{})).
		WatchesRawSource(waits).
		Complete(waits.Wrap(reconciler{Client: mgr.GetClient(), live: mgr.GetAPIReader(), locks: locks}))
	if err != nil {
		return err
	}
	err = mgr.Start(ctx)
	flush, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	return errors.Join(err, locks.Flush(flush))
}
