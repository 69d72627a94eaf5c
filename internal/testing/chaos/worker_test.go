//go:build unix && deep

package chaos_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/release"
)

const (
	workerEnv = "LEASELOCK_CHAOS_WORKER"
	ttl       = 3 * time.Second

	counterKey, permitsKey = "counter", "permits"
	permits                = 2
)

// orders is what a worker is started with.
type orders struct {
	Kubeconfig, Server, Counter string
	Format                      int // of the release that it runs; zero for the present version
}

type eventKind string

const (
	began     eventKind = "began"
	lingering eventKind = "lingering"
	acked     eventKind = "acked"
	reentered eventKind = "re-entered" // At is when the call began
	ended     eventKind = "ended"
	tornRead  eventKind = "torn read"
	lost      eventKind = "lost"
)

// event is a line of a worker's output. All processes share the machine's clock.
type event struct {
	Kind eventKind
	At   time.Time
	Key  string
	access
}

func emit(key string, kind eventKind, at time.Time, a access) {
	_ = json.NewEncoder(os.Stdout).Encode(event{kind, at, key, a})
}

// work increments the counter under the lock until its input closes. Each line of input has it linger in its
// next hold, between its read and its write, so that a fault can be aimed there.
func work(text string) error {
	var o orders
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	cfg, err := clientcmd.BuildConfigFromFlags("https://"+o.Server, o.Kubeconfig)
	if err != nil {
		return err
	}
	version := release.Present
	if o.Format > 0 {
		version = release.Released[o.Format]
	}
	c, err := version(cfg, release.Options{Identity: "worker", TTL: ttl, Skew: 30 * time.Second})
	if err != nil {
		return err
	}
	l, err := c.NewLock(types.NamespacedName{Namespace: "default", Name: counterKey})
	if err != nil {
		return err
	}
	var linger atomic.Bool
	for range 2 {
		go forever(l, func(ctx context.Context) error {
			token, _ := c.Token(ctx)
			return increment(ctx, l, access{Token: token}, o.Counter, linger.Swap(false))
		})
	}
	if c.NewSemaphore != nil {
		if err := startShares(c, o.Counter); err != nil {
			return err
		}
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		linger.Store(true)
	}
	return nil
}

func forever(l leaselock.Locker, section func(context.Context) error) {
	for ; ; time.Sleep(10 * time.Millisecond) {
		_ = leaselock.Do(context.Background(), l, section)
	}
}

// startShares starts a reader of the counter, and a user of the semaphore.
func startShares(c *release.Client, counter string) error {
	reader, readerErr := c.NewSemaphore(types.NamespacedName{Namespace: "default", Name: counterKey}, 64)
	permit, permitErr := c.NewSemaphore(types.NamespacedName{Namespace: "default", Name: permitsKey}, permits)
	if err := errors.Join(readerErr, permitErr); err != nil {
		return err
	}
	share := func(ctx context.Context, l release.Locker) (a access) {
		a.Token, _ = c.Token(ctx)
		a.Slot, a.Share = c.Slot(ctx, l)
		return a
	}
	go forever(reader, func(ctx context.Context) error {
		a := share(ctx, reader)
		defer announce(ctx, counterKey, a)()
		first, firstErr := a.send(counter)
		time.Sleep(5 * time.Millisecond)
		second, secondErr := a.send(counter)
		if firstErr == nil && secondErr == nil && first != second {
			emit(counterKey, tornRead, time.Now(), a)
		}
		return nil
	})
	go forever(permit, func(ctx context.Context) error {
		defer announce(ctx, permitsKey, share(ctx, permit))()
		time.Sleep(200 * time.Millisecond)
		return nil
	})
	return nil
}

// announce reports that a hold has begun, and then that it is lost, or that done has been called.
func announce(ctx context.Context, key string, a access) (done func()) {
	emit(key, began, time.Now(), a)
	stop := context.AfterFunc(ctx, func() { emit(key, lost, time.Now(), a) })
	return func() {
		if stop() {
			emit(key, ended, time.Now(), a)
		}
	}
}

func increment(ctx context.Context, l leaselock.Locker, a access, counter string, linger bool) error {
	defer announce(ctx, counterKey, a)()
	value, err := a.send(counter)
	if err != nil {
		return err
	}
	time.Sleep(5 * time.Millisecond)
	if linger {
		emit(counterKey, lingering, time.Now(), a)
		time.Sleep(ttl + 2*time.Second)
	}
	asked := time.Now()
	reentryErr := leaselock.Do(ctx, l, func(context.Context) error {
		emit(counterKey, reentered, asked, a)
		return nil
	})
	// It writes even if it has been told of a loss, to put the tokens to the test.
	write := access{Token: a.Token, Value: value + 1}
	_, err = write.send(counter)
	if err == nil {
		emit(counterKey, acked, time.Now(), write)
	}
	return errors.Join(reentryErr, err)
}
