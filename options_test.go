package leaselock_test

import (
	"context"
	"errors"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clientgofake "k8s.io/client-go/kubernetes/fake"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"

	"github.com/leaselock/leaselock"
)

func isInvalid(err error) bool { return errors.Is(err, leaselock.ErrInvalid) }

// offline returns a Client, and fails the test if it ever makes a request.
func offline(t *testing.T, opts ...leaselock.Option) *leaselock.Client {
	t.Helper()
	fake := clientgofake.NewClientset()
	t.Cleanup(func() { equal(t, "requests", len(fake.Actions()), 0) })
	c, err := leaselock.NewForClientset(fake.CoordinationV1(), opts...)
	must(t, err)
	return c
}

func TestBadOptionsAreRefusedWithTheirCause(t *testing.T) {
	c := offline(t)
	for _, bad := range []struct {
		says   string
		option leaselock.Option
	}{
		{"nil", nil},
		{"WithTTL", leaselock.WithTTL(0)},
		{"WithTTL", leaselock.WithTTL(-time.Second)},
		{"WithTTL", leaselock.WithTTL(math.MinInt64)},
		{"WithTTL", leaselock.WithTTL((math.MaxInt32 + 1) * time.Second)},
		{"WithTTL", leaselock.WithTTL(math.MaxInt64)},
		{"WithAcquireTimeout", leaselock.WithAcquireTimeout(-1)},
		{"WithMaxHold", leaselock.WithMaxHold(0)},
		{"WithRenewBelow", leaselock.WithRenewBelow(-1)},
		{"exceeds the TTL", leaselock.WithRenewBelow(time.Minute)},
		{"WithMaxClockSkew", leaselock.WithMaxClockSkew(-1)},
		{"namespace", leaselock.WithNamespace("a.b")},
		{"identity", leaselock.WithIdentity("")},
		{"UTF-8", leaselock.WithIdentity("\xff")},
		{"no spaces", leaselock.WithLabels(map[string]string{"k": "no spaces"})},
		{"a/b/c", leaselock.WithAnnotations(map[string]string{"a/b/c": ""})},
		{"reserved", leaselock.WithAnnotations(map[string]string{"leaselock/hold": ""})},
		{"bytes", leaselock.WithAnnotations(map[string]string{"big": strings.Repeat("x", 256<<10)})},
		{"uid", leaselock.WithOwnerReference(metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: "n"})},
	} {
		_, err := c.NewLock(fakeKey, bad.option)
		wantAPI(t, err, isInvalid, bad.says)
	}
}

func TestBadKeysAreRefusedWithTheFix(t *testing.T) {
	c := offline(t)
	for _, name := range []string{"", "Router-A", "a/b", "a b", strings.Repeat("a", 254)} {
		_, err := c.NewLock(types.NamespacedName{Namespace: "default", Name: name})
		wantAPI(t, err, isInvalid, "SafeName")
	}
	_, err := c.NewLock(types.NamespacedName{Namespace: "Default", Name: "a"})
	wantAPI(t, err, isInvalid, "namespace")

	_, err = c.NewLock(types.NamespacedName{Name: "a"})
	if _, statErr := os.Stat("/var/run/secrets/kubernetes.io/serviceaccount/namespace"); statErr == nil {
		must(t, err) // In a pod.
	} else {
		wantAPI(t, err, isInvalid, "WithNamespace")
	}
}

func TestNilArgumentsAreRefused(t *testing.T) {
	_, err := leaselock.NewForConfig(nil)
	wantAPI(t, err, isInvalid, "nil")
	_, err = leaselock.NewForConfig(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: []byte("junk")}})
	wantAPI(t, err, isInvalid, "config")
	_, err = leaselock.New(nil)
	wantAPI(t, err, isInvalid, "nil")
	_, err = leaselock.NewForClientset((*coordinationv1client.CoordinationV1Client)(nil))
	wantAPI(t, err, isInvalid, "nil")
	wantAPI(t, leaselock.Do(t.Context(), (*leaselock.Lock)(nil), func(context.Context) error { return nil }),
		isInvalid, "nil")
}

func TestPerLockOptionsAreRefusedOnAClient(t *testing.T) {
	for _, option := range []leaselock.Option{
		leaselock.WithoutKeepAlive(), leaselock.WithSharedCount(), leaselock.WithDeleteOnRelease(),
	} {
		_, err := leaselock.NewForClientset(clientgofake.NewClientset().CoordinationV1(), option)
		wantAPI(t, err, isInvalid, "does not apply to a Client: give it to")
	}
}

func TestTTLsAreRoundedUp(t *testing.T) {
	everywhere(t, func(e *env) {
		for ttl, want := range map[time.Duration]int32{
			1: 1, 500 * time.Millisecond: 1, 1500 * time.Millisecond: 2, 2 * time.Second: 2,
			(math.MaxInt32 - 1) * time.Second: math.MaxInt32 - 1,
		} {
			l := e.peer("a").lock(leaselock.WithTTL(ttl))
			held := e.acquire(e.Context(), l)
			equal(e.T, "duration", *e.lease().Spec.LeaseDurationSeconds, want)
			_ = l.Release(held) // A busy machine may outlast the shortest of these.
		}
	})
}

func TestClientOptionsAreDefaults(t *testing.T) {
	onFakes(t, func(e *env) {
		c, err := e.connect(nil, leaselock.WithNamespace(e.key.Namespace), leaselock.WithTTL(time.Minute))
		must(e.T, err)
		l, err := c.NewLock(types.NamespacedName{Name: e.key.Name})
		must(e.T, err)
		e.acquire(e.Context(), l)
		equal(e.T, "duration", *e.lease().Spec.LeaseDurationSeconds, 60)
		host, err := os.Hostname()
		must(e.T, err)
		e.busy(e.peer("b").lock(), host)
	})
}
