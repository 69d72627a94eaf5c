package leaselock

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/backend"
	"github.com/leaselock/leaselock/internal/hold"
	"github.com/leaselock/leaselock/internal/observe"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/testhook"
	"github.com/leaselock/leaselock/internal/txn"
)

// A Client takes Locks and Claims in one cluster. Make one and share it: it is safe for concurrent use, its
// memory is bounded however many keys it meets, and while idle it owns no goroutine, so it needs no Close.
type Client struct {
	store    *store.Store
	defaults settings
	memory   *txn.Memory
	lines    acquire.Lines
	metrics  *observe.Metrics // nil without WithMetrics
	health   hold.Health
}

// NewForConfig returns a Client with an API client of its own, and is the constructor to prefer. Its
// renewals never wait behind a rate limiter, and it leaves a connection that has gone silent for a new one.
// It ignores cfg's rate limit and time-out, speaks protobuf unless cfg asks for JSON, and does not change cfg.
func NewForConfig(cfg *rest.Config, opts ...Option) (*Client, error) {
	if cfg == nil {
		return nil, failure("new client", invalid("the config is nil: pass one, such as a manager's GetConfig()"))
	}
	s, err := backend.ForConfig(cfg)
	if err != nil {
		return nil, failure("new client", fmt.Errorf("%w: check the config: %w", ErrInvalid, err))
	}
	return newClient(s, opts)
}

// New returns a Client over a controller-runtime client: a manager's, a direct one, or the fake. It reads
// past a manager's cache and starts no informer. A mock or wrapper of your own is read through its Get.
// Waiters poll unless c is a [client.WithWatch].
//
// The Client shares c's rate limiter and connection. If c makes dry runs, every write fails. If c caches
// Unstructured objects, [Client.List] and [Client.Prune] read that cache.
func New(c client.Client, opts ...Option) (*Client, error) {
	if isNil(c) {
		return nil, failure("new client", invalid("the client is nil: pass one, such as a manager's GetClient()"))
	}
	if g, ok := c.(*guard); ok && g.err == nil {
		c = g.Client // Guard would hide that the client can watch.
	}
	return newClient(backend.ForClient(c), opts)
}

// NewForClientset returns a Client over the CoordinationV1() of a client-go clientset, real or fake.
//
// The Client shares c's rate limiter and connection.
func NewForClientset(c coordinationv1client.LeasesGetter, opts ...Option) (*Client, error) {
	if isNil(c) {
		return nil, failure("new client", invalid("the clientset is nil: pass a clientset's CoordinationV1()"))
	}
	locks, err := newClient(backend.ForClientset(c), opts)
	if err == nil {
		locks.lines.Tracker, _ = c.(testhook.Tracker)
	}
	return locks, err
}

func newClient(s *store.Store, opts []Option) (*Client, error) {
	host, _ := os.Hostname() // NewLock asks for WithIdentity if there is none.
	defaults, err := settings{
		identity: host,
		logger:   logr.FromSlogHandler(slog.Default().Handler()),
		ttl:      defaultTTL,
		skew:     defaultSkew,
	}.with(atClient, opts)
	if err != nil {
		return nil, failure("new client", err)
	}
	// A panic is raised again in the caller's goroutine, with the same value but not the same stack.
	s.OnPanic = func(p *store.Panic) { defaults.logger.Error(p, "The Kubernetes client panicked") }
	c := &Client{store: s, defaults: defaults, memory: txn.NewMemory()}
	if defaults.registerer != nil {
		if c.metrics, err = observe.Register(defaults.registerer); err != nil {
			return nil, failure("new client",
				fmt.Errorf("%w: WithMetrics: use a Registerer that has no other leaselock_ metrics: %w",
					ErrInvalid, err))
		}
	}
	return c, nil
}

// Flush frees each Lease that the Client keeps with nobody inside, such as a batch or a request's turn. Then it
// waits until its releases and withdrawals in the background are done, or ctx ends, and returns their errors. It
// never ends a hold that is in use, and the Client stays usable.
//
// Call it after the manager's Start has returned, with a context that has not ended. A process that exits
// without it costs others what a crash does.
func (c *Client) Flush(ctx context.Context) error {
	if ctx == nil {
		return failure("flush", invalid("the context is nil: pass one"))
	}
	return failure("flush", c.lines.Flush(ctx))
}

// Healthz is a healthz.Checker for a liveness probe. It fails while a lost hold has gone unreleased for more
// than its TTL. The code inside that hold is stuck, and keeps the Client's other goroutines out until the
// process restarts. Healthz makes no request, so an outage of the API server alone does not fail it.
func (c *Client) Healthz(*http.Request) error {
	if stuck := c.health.Stuck(); len(stuck) > 0 {
		return fmt.Errorf("leaselock: lost more than a TTL ago, and still not released: %s", strings.Join(stuck, ", "))
	}
	return nil
}

// request describes a Lock with these settings to the engine.
func (c *Client) request(key types.NamespacedName, s settings) *acquire.Request {
	return &acquire.Request{
		Lines: &c.lines, Lease: c.lease(key, s), Observer: c.observer(key, s), Refuse: refusal,
		Terms: acquire.Terms{
			Identity: s.identity, TTL: s.ttl, Limit: s.limit, Reason: s.reason, Meta: s.meta,
			KeepAlive: !s.noKeepAlive, DeleteOnRelease: s.deleteOnRelease, Batch: s.batch,
		},
	}
}

// lease returns the engine's way to the Lease named by key, which must be resolved.
func (c *Client) lease(key types.NamespacedName, s settings) txn.Lease {
	return txn.Lease{Store: c.store, Memory: c.memory, Key: key, Skew: s.skew}
}

func (c *Client) observer(key types.NamespacedName, s settings) observe.Observer {
	return observe.Observer{Key: key, Logger: s.logger, Metrics: c.metrics, Events: s.events}
}
