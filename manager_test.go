package leaselock_test

import (
	"context"
	"sync"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// manager returns a real manager for the test's namespace.
func (e *env) manager(cfg *rest.Config, opts manager.Options) manager.Manager {
	e.Helper()
	mgr, err := manager.New(cfg, managerOptions(e.key.Namespace, opts))
	must(e.T, err)
	return mgr
}

func managerOptions(namespace string, opts manager.Options) manager.Options {
	opts.Cache = cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}}
	opts.Metrics, opts.Controller.SkipNameValidation = metricsserver.Options{BindAddress: "0"}, ptr.To(true)
	return opts
}

// run runs mgr until stop is called, or the test ends.
func (e *env) run(mgr manager.Manager) (stop func()) {
	ctx, cancel := context.WithCancel(e.Context())
	ended := make(chan error)
	go func() { ended <- mgr.Start(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			e.Error(err)
		}
	})
	e.Cleanup(stop)
	<-mgr.Elected()
	return stop
}
