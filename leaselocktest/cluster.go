// Package leaselocktest runs the real lock protocol in memory, for unit tests of code that uses leaselock.
//
//	cluster := leaselocktest.New(t)
//	r := &Reconciler{Locks: cluster.Client()}
//	release := cluster.Hold(key) // The lock is busy until release is called.
//
// Unlike the fake clients, its store sets UIDs, honours preconditions and gives tokens that always rise. Unlike an
// API server, it accepts a namespace that does not exist. It needs no binaries and does no waiting of its own, with
// or without testing/synctest. From Ginkgo, pass GinkgoTB() to [New].
package leaselocktest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/backend"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testhook"
	"github.com/leaselock/leaselock/internal/txn"
)

// rival is the holder that [Cluster.Hold] shows.
const rival = "rival"

var errTestOver = errors.New("leaselocktest: the test has ended")

// A Cluster is the Leases of one test. It is safe for concurrent use. A key without a namespace is in "default".
type Cluster struct {
	t     testing.TB
	store memstore.Store
	admin *leaselock.Client // which Fail does not reach

	mu       sync.Mutex
	clients  []*leaselock.Client
	holds    map[*tracked]bool
	failures []*error          // those in force, the latest last
	watches  map[*watcher]bool // which a failure breaks
}

// tracked is a Lock's hold that is not yet released.
type tracked struct {
	key types.NamespacedName
	testhook.Tenure
}

// New returns an empty Cluster. At clean-up it fails the test if a Lock is still held. Claims may stay.
func New(t testing.TB) *Cluster {
	if t == nil {
		panic("leaselocktest: New needs the test's testing.TB")
	}
	t.Helper()
	c := &Cluster{t: t, holds: map[*tracked]bool{}, watches: map[*watcher]bool{}}
	c.admin = c.connect(clientset{cluster: c, immune: true}, rival, nil)
	t.Cleanup(func() {
		t.Helper()
		c.Fail(errTestOver) // Nothing may go on waiting or renewing.
		for _, h := range c.held() {
			if h.Taken() {
				t.Errorf(
					"leaselocktest: the Lock on %v was not released: call Release once for each Acquire, or use Do",
					h.key)
			}
			h.Break()
		}
	})
	return c
}

// Client returns a new Client, which acts as another process would. Unless opts say otherwise its identity is
// "client-1", "client-2" and so on, its namespace is "default", and it logs nothing. A bad option fails the test.
func (c *Cluster) Client(opts ...leaselock.Option) *leaselock.Client {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	client := c.connect(clientset{cluster: c}, fmt.Sprint("client-", len(c.clients)+1), opts)
	c.clients = append(c.clients, client)
	return client
}

func (c *Cluster) connect(set clientset, identity string, opts []leaselock.Option) *leaselock.Client {
	c.t.Helper()
	client, err := leaselock.NewForClientset(set, append([]leaselock.Option{
		leaselock.WithIdentity(identity), leaselock.WithNamespace(metav1.NamespaceDefault),
		leaselock.WithLogger(logr.Discard()),
	}, opts...)...)
	c.must(err)
	return client
}

func (c *Cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("leaselocktest: %v", err)
	}
}

// Hold has a holder named "rival" take key, and keep every kind of Lock and Claim out until release is called.
// It fails the test if key is held already. A batch that nobody is inside does not count: Hold flushes the Clients.
func (c *Cluster) Hold(key types.NamespacedName) (release func()) {
	c.t.Helper()
	ctx := context.Background()
	before, err := c.admin.Inspect(ctx, key)
	c.must(err)
	if before.Holder != "" && !before.Expired {
		c.flush(ctx)
		before, err = c.admin.Inspect(ctx, key)
		c.must(err)
	}
	if before.Holder != "" && !before.Expired {
		c.t.Fatalf("leaselocktest: Hold: %v is held by %q: release that first, or end it with Lose",
			before.Key, before.Holder)
	}
	c.must(c.lockForGood(ctx, before))
	held, err := c.admin.Inspect(ctx, key)
	c.must(err)
	return func() {
		c.t.Helper()
		c.must(c.admin.ForceRelease(ctx, held))
	}
}

func (c *Cluster) flush(ctx context.Context) {
	c.mu.Lock()
	clients := slices.Clone(c.clients)
	c.mu.Unlock()
	for _, client := range clients {
		_ = client.Flush(ctx) // What it fails to free is still seen to be held.
	}
}

// lockForGood stores a Lock's hold that never expires, in the place of any that has expired. A Claim would not
// do, since others can take one over.
func (c *Cluster) lockForGood(ctx context.Context, seen leaselock.Status) error {
	direct := backend.ForClientset(clientset{cluster: c, immune: true})
	lease := txn.Lease{Store: direct, Memory: txn.NewMemory(), Key: seen.Key}
	_, err := lease.Run(ctx, txn.Brief(), txn.View{}, func(v txn.View, _ txn.Facts) (*record.Write, error) {
		if !v.Free() && !v.Renewed().Equal(seen.Renewed) {
			return nil, fmt.Errorf("%v was taken during Hold", seen.Key)
		}
		return v.Take(record.Hold{Kind: record.Lock, Holder: rival, TTL: record.MaxTTL})
	})
	return err
}

// Lose ends every hold on key, and leaves it free. When it returns, the contexts of the Locks that held key
// have ended with [leaselock.ErrLost]. It fails the test if nobody holds key.
func (c *Cluster) Lose(key types.NamespacedName) {
	c.t.Helper()
	ctx := context.Background()
	seen, err := c.admin.Inspect(ctx, key)
	c.must(err)
	if seen.Holder == "" {
		c.t.Fatalf("leaselocktest: Lose: nobody holds %v: call it from inside the critical section", seen.Key)
	}
	// The holders are told first, so that no waiter enters beside them.
	for _, h := range c.held() {
		if h.key == seen.Key {
			h.Break()
		}
	}
	c.must(c.admin.ForceRelease(ctx, seen))
}

// Fail has every request of every Client fail with err, until restore is called. Such a request is not
// retried, so a call that would have waited for the server returns err at once. A hold that is not renewed
// is lost at its usual time.
func (c *Cluster) Fail(err error) (restore func()) {
	c.t.Helper()
	if err == nil {
		c.t.Fatal("leaselocktest: Fail: the error is nil: pass the one that requests should fail with")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failures = append(c.failures, &err)
	for w := range c.watches {
		w.cancel()
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.failures = slices.DeleteFunc(c.failures, func(other *error) bool { return other == &err })
	}
}

func (c *Cluster) held() []*tracked {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.SortedFunc(maps.Keys(c.holds), func(a, b *tracked) int {
		return cmp.Compare(a.key.String(), b.key.String())
	})
}

// Held returns a context that looks held, for a mock [leaselock.Locker] to return. [leaselock.Token] gives
// token, and [leaselock.Depth] counts the calls of Held with that token. [leaselock.Guard] reads live with it.
func Held(ctx context.Context, token int64) context.Context {
	h := mockHold{token: token, depth: 1}
	if outer, ok := ctx.Value(testhook.LastHold{}).(mockHold); ok && outer.token == token {
		h.depth += outer.depth
	}
	return context.WithValue(ctx, testhook.LastHold{}, h)
}

type mockHold struct {
	token int64
	depth int
}

func (h mockHold) Token() (int64, bool) { return h.token, true }

func (h mockHold) Depth() int { return h.depth }
