package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/lib/clock"
	"offing/storage"
)

const (
	// policyKey names the object with the policy of the replica that last found another one there. Replicas that agree
	// therefore only read it, and those that disagree keep replacing it.
	policyKey          = "policy.json"
	policyPollInterval = 5 * time.Second
	// mismatchGracePeriod is how long replicas may disagree, as they do during a rolling update, before that is a failure.
	mismatchGracePeriod = time.Minute
	// agreementPollCount is the number of consecutive polls without another policy that end a disagreement.
	agreementPollCount = 4

	mismatchFailure = "policy_mismatch"
)

// localKeys are the top-level keys that may differ between replicas, or that hold only secrets.
var localKeys = []string{"listen", "public_url", "storage", "storage_id", "s3", "limits", "webhook"}

// Policy has the configuration values that all replicas must share, by key.
type Policy map[string]string

// GetSharedPolicy returns the policy of c, which has no secrets.
func (c *Config) GetSharedPolicy() Policy {
	sections := c.ListSections()
	if c.HookSection != nil {
		sections = append(sections, config.Section{Key: "hook", Value: c.HookSection})
	}
	values := config.ListValues(sections...)
	maps.DeleteFunc(values, func(key, _ string) bool {
		section, _, _ := strings.Cut(key, ".")
		return slices.Contains(localKeys, section)
	})
	return values
}

// GetHash identifies p. It does not depend on the spelling of the configuration.
func (p Policy) GetHash() string {
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q", map[string]string(p))))
}

// formatChanges lists the keys whose values differ between previous and p.
func (p Policy) formatChanges(previous Policy) string {
	keys := slices.Sorted(maps.Keys(p))
	for _, key := range slices.Sorted(maps.Keys(previous)) {
		if _, exists := p[key]; !exists {
			keys = append(keys, key)
		}
	}
	var changes []string
	for _, key := range keys {
		if p[key] != previous[key] {
			changes = append(changes, fmt.Sprintf("%s: %s -> %s", key, cmp.Or(previous[key], "unset"), cmp.Or(p[key], "unset")))
		}
	}
	return cmp.Or(strings.Join(changes, "; "), "no change")
}

// storedPolicy is the content of policyKey.
type storedPolicy struct {
	Host   string `json:"host"`
	Policy Policy `json:"policy"`
}

// readStoredPolicy returns a nil Policy if the object is absent or damaged.
func (s *Server) readStoredPolicy(ctx context.Context) (stored storedPolicy, err error) {
	data, err := storage.ReadAll(ctx, s.store.Objects, policyKey)
	if errors.Is(err, fs.ErrNotExist) || err == nil && json.Unmarshal(data, &stored) != nil {
		return storedPolicy{}, nil
	}
	return stored, err
}

func getHostName() string {
	name, _ := os.Hostname()
	return cmp.Or(name, "unknown")
}

// recordPolicyEvent records the hash of the policy that is in effect after action.
func (s *Server) recordPolicyEvent(action, description string) {
	s.auditLog.AddEvents(api.Event{Kind: api.EventPolicy, Action: action, ID: s.getConfig().GetSharedPolicy().GetHash(), Subject: getHostName(), Reason: description})
}

// recordStart records the policy with which this replica starts, and its differences from the one in the store.
func (s *Server) recordStart(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	switch stored, err := s.readStoredPolicy(ctx); {
	case err != nil:
		s.recordPolicyEvent("start", "the previous policy cannot be read from the store")
	case stored.Policy == nil:
		s.recordPolicyEvent("start", "the store has no previous policy")
	default:
		s.recordPolicyEvent("start", s.getConfig().GetSharedPolicy().formatChanges(stored.Policy))
	}
}

// publishPolicy stores this replica's policy unless the store has it. It returns what it has replaced, if anything.
func (s *Server) publishPolicy(ctx context.Context) (replaced storedPolicy, err error) {
	own := s.getConfig().GetSharedPolicy()
	stored, err := s.readStoredPolicy(ctx)
	if err != nil || maps.Equal(stored.Policy, own) {
		return replaced, err
	}
	data, err := json.Marshal(storedPolicy{getHostName(), own}, json.Deterministic(true))
	if err == nil {
		err = storage.WriteAll(ctx, s.store.Objects, policyKey, data)
	}
	return stored, err
}

// watchPolicy reports a failure while another running replica has a different policy, until ctx is done.
func (s *Server) watchPolicy(ctx context.Context) {
	var disagreedSince time.Time
	for agreementCount := 0; ; {
		switch other, err := s.publishPolicy(ctx); {
		case err != nil: // The store reports its own failures.
		case other.Policy == nil:
			if agreementCount++; agreementCount == agreementPollCount || disagreedSince.IsZero() {
				disagreedSince = time.Time{}
				s.failures.Clear(mismatchFailure, "")
			}
		case disagreedSince.IsZero():
			agreementCount, disagreedSince = 0, s.opts.Now()
		default:
			if own := s.getConfig().GetSharedPolicy(); s.opts.Now().Sub(disagreedSince) >= mismatchGracePeriod {
				s.failures.Set(mismatchFailure, "", fmt.Sprintf("The replica on %s has the policy %s, and the one on %s has %s (%.1000s). "+
					"Clients get the verdicts of either. Give every replica the same configuration, and reload or restart it.",
					other.Host, other.Policy.GetHash(), getHostName(), own.GetHash(), own.formatChanges(other.Policy)))
			}
			agreementCount = 0
		}
		if !clock.SleepFor(ctx, policyPollInterval) {
			return
		}
	}
}
