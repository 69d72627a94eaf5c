package release_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/release"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	flag.Parse()
	if !testing.Short() {
		release.Relaunch()
	}
	testenv.RunMoreAtOnce()
	klog.SetLogger(logr.Discard())
	testenv.Main(m)
}

// cluster is a namespace on a real server, with the rights that the docs ask for.
type cluster struct {
	*testing.T
	cfg *rest.Config
	key types.NamespacedName
}

func newCluster(t *testing.T) cluster {
	t.Helper()
	t.Parallel()
	plane := testenv.Shared(t)
	ns := plane.Namespace(t)
	return cluster{
		t, plane.User(t, ns, testenv.LeaseRule("get", "list", "create", "patch", "watch", "delete")),
		types.NamespacedName{Namespace: ns, Name: "pool"},
	}
}

func (c cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c cluster) wantErr(err, want error) {
	c.Helper()
	if !errors.Is(err, want) {
		c.Fatalf("got the error %v, want %v", err, want)
	}
}

func (c cluster) connect(v release.Version, identity string, ttl time.Duration) (*release.Client, release.Locker) {
	c.Helper()
	client, err := v(c.cfg, release.Options{Identity: identity, TTL: ttl})
	c.must(err)
	l, err := client.NewLock(c.key)
	c.must(err)
	return client, l
}

func (c cluster) shows(observer *release.Client, holder string, waiters ...string) {
	c.Helper()
	testenv.Eventually(c, fmt.Sprint("the Lease to show ", holder, waiters), func() bool {
		s, err := observer.Inspect(c.Context(), c.key)
		return err == nil && s.Holder == holder && slices.Equal(s.Waiters, waiters)
	})
}

// eachRelease runs test for each released version.
func eachRelease(t *testing.T, test func(t *testing.T, released release.Version)) {
	t.Helper()
	t.Parallel()
	for _, format := range release.Formats {
		t.Run(fmt.Sprint("format ", format), func(t *testing.T) { test(t, release.Released[format]) })
	}
}

// bothWays runs test on the present version and each released one, with either as the first.
func bothWays(t *testing.T, test func(c cluster, first, second release.Version)) {
	t.Helper()
	eachRelease(t, func(t *testing.T, released release.Version) {
		t.Parallel()
		t.Run("released first", func(t *testing.T) { test(newCluster(t), released, release.Present) })
		t.Run("present first", func(t *testing.T) { test(newCluster(t), release.Present, released) })
	})
}

func nothing(context.Context) error { return nil }

func TestLocksExcludeEachOtherAndBothAreServed(t *testing.T) {
	c := newCluster(t)
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var inside atomic.Int32
	var lastToken atomic.Int64
	var wg sync.WaitGroup
	for i := range 8 {
		versions := []release.Version{release.Released[1], release.Released[2], release.Present, release.Present}
		client, l := c.connect(versions[i%len(versions)], "node", time.Minute)
		wg.Go(func() {
			for range 15 {
				if err := leaselock.Do(ctx, l, func(ctx context.Context) error {
					defer inside.Add(-1)
					if token, _ := client.Token(ctx); inside.Add(1) != 1 || lastToken.Swap(token) >= token {
						return errors.New("two holders at once, or a token that did not rise")
					}
					time.Sleep(2 * time.Millisecond)
					return nil
				}); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

func TestEachReadsAndQueuesBehindTheOthersLock(t *testing.T) {
	bothWays(t, func(c cluster, first, second release.Version) {
		a, holder := c.connect(first, "node_a", time.Hour)
		held, err := holder.Acquire(c.Context())
		c.must(err)
		var names []string
		served := make(chan error)
		for i, v := range []release.Version{second, first, second, first} {
			names = append(names, fmt.Sprint("waiter ", i))
			waiter, l := c.connect(v, names[i], time.Hour)
			go func() { served <- leaselock.Do(c.Context(), l, nothing) }()
			c.shows(waiter, "node_a", names...)
			c.shows(a, "node_a", names...)
			c.wantErr(waiter.Claim(c.Context(), c.key, "b", func(string) bool { return true }), waiter.ErrHeld)
		}
		c.must(holder.Release(held))
		for range names {
			c.must(<-served)
		}
		c.shows(a, "")
	})
}

func TestEachHonoursAndContinuesTheOthersClaim(t *testing.T) {
	bothWays(t, func(c cluster, first, second release.Version) {
		ctx := c.Context()
		a, _ := c.connect(first, "a", time.Hour)
		b, l := c.connect(second, "b", time.Hour)
		c.must(a.Claim(ctx, c.key, "machine", nil))
		c.wantErr(b.Claim(ctx, c.key, "other", nil), b.ErrHeld)
		c.wantErr(leaselock.TryDo(ctx, l, nothing), b.ErrHeld)
		c.must(b.Claim(ctx, c.key, "machine", nil))
		c.must(a.Claim(ctx, c.key, "machine", nil))
		c.must(b.Unclaim(ctx, c.key, "machine"))
		c.must(a.Claim(ctx, c.key, "other", nil))
		c.must(b.ForceRelease(ctx, c.key))
		c.shows(a, "")

		short, _ := c.connect(first, "short", time.Second)
		c.must(short.Claim(ctx, c.key, "dead", nil))
		c.must(leaselock.Do(ctx, l, nothing))
		testenv.Eventually(c, "the free Lease to be pruned", func() bool {
			n, err := a.Prune(ctx, c.key.Namespace)
			return err == nil && n == 1
		})
	})
}

func TestEachHonoursTheOthersNames(t *testing.T) {
	bothWays(t, func(c cluster, first, second release.Version) {
		ctx, ns, one, two := c.Context(), c.key.Namespace, types.NamespacedName{Name: "one"}, types.NamespacedName{
			Name: "two",
		}
		a, _ := c.connect(first, "a", time.Hour)
		b, _ := c.connect(second, "b", time.Hour)
		c.must(a.Names.Register(ctx, ns, "shop", one))
		if err := b.Names.Register(ctx, ns, "shop", two); !apierrors.IsAlreadyExists(err) {
			c.Fatalf("got %v, want AlreadyExists", err)
		}
		c.must(a.Names.TryLock(ctx, ns, "shop"))
		c.wantErr(b.Names.TryLock(ctx, ns, "shop"), b.ErrHeld)
		c.must(b.Names.Unlock(ctx, ns, "shop"))
		c.must(b.Names.Rename(ctx, ns, "shop", "store", one))
		if owner, err := a.Names.Owner(ctx, ns, "store"); err != nil || owner != one {
			c.Fatalf("got %v and %v, want %v", owner, err, one)
		}
		c.must(a.Names.Deregister(ctx, ns, "store", one))
		c.must(b.Names.Register(ctx, ns, "store", two))
	})
}

func (c cluster) present() *leaselock.Client {
	c.Helper()
	client, err := leaselock.NewForConfig(c.cfg, leaselock.WithLogger(logr.Discard()))
	c.must(err)
	return client
}

func TestToAReleaseALiveShareIsAHold(t *testing.T) {
	eachRelease(t, func(t *testing.T, released release.Version) {
		c := newCluster(t)
		ctx, present := t.Context(), c.present()
		old, l := c.connect(released, "old", time.Hour)
		_, err := present.Claim(ctx, c.key, "long", leaselock.WithoutExpiry(), leaselock.WithLimit(2))
		c.must(err)
		_, err = present.Claim(ctx, c.key, "short", leaselock.WithTTL(time.Second), leaselock.WithLimit(2))
		c.must(err)

		served := make(chan error, 1)
		go func() { served <- leaselock.Do(ctx, l, nothing) }()
		c.shows(old, "leaselock-shares", "old")
		time.Sleep(3 * time.Second)
		c.wantErr(old.Claim(ctx, c.key, "old", func(holder string) bool {
			if holder != "long" && holder != "short" {
				t.Errorf("it was asked about %q", holder)
			}
			return false
		}), old.ErrHeld)
		if n, err := old.Prune(ctx, c.key.Namespace); n != 0 || err != nil || len(served) > 0 {
			t.Fatalf("it pruned %d, with the error %v, and entered %d times", n, err, len(served))
		}
		c.must(present.Unclaim(ctx, c.key, "long")) // Only a dead share is left.
		c.must(<-served)

		s, err := present.Claim(ctx, c.key, "next", leaselock.WithTTL(time.Hour), leaselock.WithLimit(1))
		if err != nil || s.Slot != 0 {
			t.Fatalf("got %+v and %v: the dead share came back", s, err)
		}
	})
}

func TestAReasonIsNotShownForAReleasesHold(t *testing.T) {
	eachRelease(t, func(t *testing.T, released release.Version) {
		c := newCluster(t)
		ctx, present := t.Context(), c.present()
		old, _ := c.connect(released, "old", time.Hour)
		_, err := present.Claim(ctx, c.key, "machine", leaselock.WithTTL(time.Hour), leaselock.WithReason("upgrade"))
		c.must(err)
		c.must(old.Unclaim(ctx, c.key, "machine"))
		c.must(old.Claim(ctx, c.key, "machine", nil))
		if s, err := present.Inspect(ctx, c.key); err != nil || s.Holder != "machine" || s.Reason != "" {
			t.Fatalf("got %+v and %v, want no reason", s, err)
		}
	})
}

func TestSharesOfFormat2AndThePresentKeepOneLimit(t *testing.T) {
	c := newCluster(t)
	var inSlot [2]atomic.Int32
	var wg sync.WaitGroup
	for i := range 4 {
		client, _ := c.connect([]release.Version{release.Released[2], release.Present}[i%2], "node", time.Minute)
		l, err := client.NewSemaphore(c.key, len(inSlot))
		c.must(err)
		wg.Go(func() {
			for range 8 {
				err := leaselock.Do(t.Context(), l, func(ctx context.Context) error {
					slot, _ := client.Slot(ctx, l)
					defer inSlot[slot].Add(-1)
					if inSlot[slot].Add(1) != 1 {
						return errors.New("two shares in one slot")
					}
					time.Sleep(20 * time.Millisecond)
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

func TestAReleaseReadsAClaimWithDataAsHeld(t *testing.T) {
	t.Parallel()
	for format, keepsData := range map[int]bool{1: true, 2: false} {
		t.Run(fmt.Sprint("format ", format), func(t *testing.T) {
			c := newCluster(t)
			ctx, present := t.Context(), c.present()
			old, _ := c.connect(release.Released[format], "old", time.Hour)
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n", UID: "1"}}
			opts := []leaselock.Option{
				leaselock.WithTTL(time.Hour), leaselock.WithData(map[string]string{"k": "v"}),
				leaselock.WithHolderObject(node, scheme.Scheme,
					controllerfake.NewClientBuilder().WithObjects(node).Build()),
			}
			_, err := present.Claim(ctx, c.key, "machine", append(opts, leaselock.WithLimit(2))...)
			c.must(err)
			c.wantErr(old.Claim(ctx, c.key, "other", nil), old.ErrHeld)
			c.must(present.Unclaim(ctx, c.key, "machine"))

			_, err = present.Claim(ctx, c.key, "machine", opts...)
			c.must(err)
			c.shows(old, "machine")
			c.wantErr(old.Claim(ctx, c.key, "other", nil), old.ErrHeld)
			c.must(old.Claim(ctx, c.key, "machine", nil))
			if s, err := present.Inspect(ctx, c.key); err != nil || s.Holder != "machine" ||
				(s.Data != nil) != keepsData {
				t.Fatalf("after the release's renewal got %+v and %v", s, err)
			}
		})
	}
}
