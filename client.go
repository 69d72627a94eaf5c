package leaselock

import (
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/store"
)

// A Client takes Locks and Claims in one cluster. Make one and share it: it is safe for concurrent use, its
// memory is bounded however many keys it meets, and while idle it owns no goroutine, so it needs no Close.
type Client struct {
	store    *store.Store
	defaults settings
	memory   *memory
	lines    lines
	metrics  *metrics // nil without WithMetrics
}

// NewForConfig returns a Client with an API client of its own, and is the constructor to prefer. Its
// renewals never wait behind a rate limiter, and it judges expiry by the API server's clock, so a wrong
// local clock does no harm. It ignores cfg's rate limit and time-out, and does not change cfg.
func NewForConfig(cfg *rest.Config, opts ...Option) (*Client, error) {
	if cfg == nil {
		return nil, failure("new client", invalid("the config is nil: pass one, such as a manager's GetConfig()"))
	}
	s, err := store.ForConfig(cfg)
	if err != nil {
		return nil, failure("new client", fmt.Errorf("%w: check the config: %w", ErrInvalid, err))
	}
	return newClient(s, opts)
}

// New returns a Client over a controller-runtime client: a manager's, a direct one, or the fake. It reads
// past a manager's cache and starts no informer. Waiters poll unless c is a [client.WithWatch].
//
// The Client shares c's rate limiter, and assumes that the local clock is within [WithMaxClockSkew] of the
// API server's. If c wraps a client that caches Unstructured objects, exempt Leases from that cache.
func New(c client.Client, opts ...Option) (*Client, error) {
	if isNil(c) {
		return nil, failure("new client", invalid("the client is nil: pass one, such as a manager's GetClient()"))
	}
	return newClient(store.ForClient(c), opts)
}

// NewForClientset returns a Client over the CoordinationV1() of a client-go clientset, real or fake.
//
// The Client shares c's rate limiter, and assumes that the local clock is within [WithMaxClockSkew] of the
// API server's.
func NewForClientset(c coordinationv1client.LeasesGetter, opts ...Option) (*Client, error) {
	if isNil(c) {
		return nil, failure("new client", invalid("the clientset is nil: pass a clientset's CoordinationV1()"))
	}
	return newClient(store.ForClientset(c), opts)
}

func newClient(s *store.Store, opts []Option) (*Client, error) {
	host, _ := os.Hostname() // NewLock asks for WithIdentity if there is none.
	defaults, err := settings{
		identity: host,
		logger:   logr.FromSlogHandler(slog.Default().Handler()),
		ttl:      defaultTTL,
		skew:     defaultSkew,
	}.with(atClient, opts)
	c := &Client{store: s, defaults: defaults, memory: newMemory()}
	if err == nil && defaults.registerer != nil {
		c.metrics, err = registerMetrics(defaults.registerer)
	}
	if err != nil {
		return nil, failure("new client", err)
	}
	return c, nil
}

// target is one Lease, with the settings of the call or Lock that deals with it.
type target struct {
	settings
	client *Client
	key    types.NamespacedName
}

func (c *Client) target(defaults settings, p place, key types.NamespacedName, opts []Option) (*target, error) {
	s, err := defaults.with(p, opts)
	if err != nil {
		return nil, err
	}
	if key, err = s.resolve(key); err != nil {
		return nil, err
	}
	return &target{settings: s, client: c, key: key}, nil
}

func (t *target) log(ctx context.Context) logr.Logger {
	logger, err := logr.FromContext(ctx)
	if err != nil {
		logger = t.logger
	}
	return logger.WithValues("lease", t.key.String())
}
